"""CUDA graphs against eager launches."""

import random

import pytest
import torch

from loramux import SamplingParams
from loramux.engine.worker.batch_buffer import BatchShape
from loramux.engine.worker.graphs import plan_shapes
from tests.engine.checks import assert_same, small_llm
from tests.zoo import cached_zoo


def mixed_traffic(names, count=60):
    """Requests that end at different times, so the batch's size and adapters change every step."""
    rng = random.Random(0)
    prompts = [[rng.randrange(10, 300) for _ in range(rng.randint(1, 50))] for _ in range(count)]
    options = dict(temperature=0, logprobs=0, ignore_eos=True)
    params = [SamplingParams(max_tokens=rng.randint(1, 12), **options) for _ in prompts]
    return prompts, params, [rng.choice([None, *names]) for _ in prompts]


@pytest.mark.gpu
@pytest.mark.parametrize("base", ["llama", "qwen3_moe"])
def test_graphs_equal_eager_while_the_mix_changes(base):
    zoo = cached_zoo()
    adapters = {entry.name: entry.adapter for entry in zoo.matching(base)}
    results = {}
    for cuda_graphs in (True, False):
        with small_llm(zoo.base(base), cuda_graphs=cuda_graphs, max_sequences=7) as llm:
            llm._engine.shards.local.pool.fill_(torch.nan)
            llm.load_adapters(adapters)
            results[cuda_graphs] = llm.generate(*mixed_traffic(list(adapters)))
            counters = llm._engine.status().counters
            assert counters.graph_steps == (counters.steps if cuda_graphs else 0)
    for replayed, eager in zip(results[True], results[False], strict=True):
        assert_same(replayed, eager)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [{}, dict(quantization="nf4"), dict(quantization="fp8", kv_cache_dtype="fp8")],
    ids=str,
)
def test_the_same_batch_gives_the_same_bits_and_nothing_compiles_meanwhile(settings, monkeypatch):
    import triton

    zoo = cached_zoo()
    adapters = {entry.name: entry.adapter for entry in zoo.matching("llama")}
    with small_llm(zoo.base("llama"), dtype="bfloat16", prefix_cache=False, **settings) as llm:
        compiled = []
        hook = "jit_cache_hook"
        monkeypatch.setattr(
            triton.knobs.runtime, hook, lambda **call: compiled.append(call["repr"])
        )
        llm.load_adapters(adapters)
        traffic = mixed_traffic(list(adapters), count=20)
        llm.generate(*traffic)  # the adapters arrive in no fixed order
        first = llm.generate(*traffic)
        assert all(llm.generate(*traffic) == first for _ in range(50))
    assert compiled == []


@pytest.mark.parametrize("shards_lora", [False, True])
@pytest.mark.parametrize(("max_sequences", "max_batch_tokens"), [(256, 2048), (7, 50), (1, 1)])
def test_the_largest_batch_of_every_kind_has_a_shape(max_sequences, max_batch_tokens, shards_lora):
    shapes = list(plan_shapes(max_sequences, max_batch_tokens, shards_lora))
    assert len(shapes) == len(set(shapes))
    assert BatchShape(max_sequences, False, 0, False) in shapes
    for lora_rank, has_vectors in ((0, False), (1024, False), (1024, True)):
        assert BatchShape(max_batch_tokens, True, lora_rank, has_vectors) in shapes
