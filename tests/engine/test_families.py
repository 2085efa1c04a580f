"""Today's families give PEFT's answer, however the work is cut up."""

import pytest

from loramux import SamplingParams
from loramux.adapters.ref import AdapterRef
from loramux.engine.messages import Request
from loramux.models.checkpoint import RoundedCheckpoint
from loramux.models.formats.quantized import Quantized
from loramux.models.pages import PageLayout
from tests.engine.checks import GREEDY, assert_matches_peft, assert_same, run_to_end, small_llm
from tests.engine.padding import fill_scratch, pad_as_graphs_do
from tests.zoo.families import BASES, ONE_OF_EACH, cached_family_zoo

WAYS = {
    "whole": {},
    "replicated": dict(tensor_parallel=2),
    "full": dict(tensor_parallel=2, lora_sharding="full"),
    "tiny_chunks": dict(max_batch_tokens=5),
}
each_base = pytest.mark.parametrize("base", BASES)


@pytest.mark.parametrize("base", ONE_OF_EACH)
def test_an_all_linear_adapter_matches_peft(base):
    zoo = cached_family_zoo(base)
    with small_llm(zoo.base(base)) as llm:
        assert_matches_peft(llm, zoo.matching(base))


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", [0, 1])
@each_base
def test_every_form_of_adapter_matches_peft(base, seed, way, shards_in_threads):
    zoo = cached_family_zoo(base, seed, every_case=True)
    with small_llm(zoo.base(base), **WAYS[way]) as llm:
        assert_matches_peft(llm, zoo.matching(base))


@pytest.mark.slow
@each_base
def test_padding_rows_and_stale_memory_reach_no_answer(base, monkeypatch, shards_in_threads):
    zoo = cached_family_zoo(base, every_case=True)
    pad_as_graphs_do(monkeypatch)
    fill_scratch(monkeypatch, with_nan=True)
    with small_llm(zoo.base(base), tensor_parallel=2) as llm:
        assert_matches_peft(llm, zoo.matching(base))


@pytest.mark.slow
@each_base
def test_a_cached_prefix_gives_the_same_answer(base, monkeypatch):
    monkeypatch.setattr("loramux.engine.scheduling.snapshots.INTERVAL_BLOCKS", 1)
    zoo = cached_family_zoo(base, every_case=True)
    with small_llm(zoo.base(base)) as llm:
        assert_matches_peft(llm, zoo.matching(base))
        for entry in zoo:
            prompt = entry.prompts[-1]
            (result,) = llm.generate(prompt.token_ids, GREEDY, entry.name)
            assert result.num_cached_tokens >= 64
            assert_same(result, prompt.reference, entry.name)


@pytest.mark.slow
@each_base
def test_a_stream_that_is_resumed_goes_on_as_it_would_have(base):
    (entry,) = cached_family_zoo(base)
    prompt, expected = entry.prompts[0].token_ids, entry.prompts[0].reference.token_ids
    with small_llm(entry.base) as llm:
        llm._engine.add(
            Request(
                id="resumed",
                prompt_token_ids=prompt,
                params=GREEDY,
                adapter=AdapterRef("tuned", str(entry.adapter)),
                generated_token_ids=tuple(expected[:3]),
            )
        )
        outputs = run_to_end(llm._engine)["resumed"]
    assert [output.token_id for output in outputs] == expected[3:]


@pytest.mark.slow
@each_base
def test_preempted_sequences_give_the_same_answer(base, monkeypatch):
    monkeypatch.setattr("loramux.engine.scheduling.snapshots.INTERVAL_BLOCKS", 1)
    (entry,) = cached_family_zoo(base)
    prompts = [entry.prompts[0].token_ids[start:] for start in range(8)]
    params = SamplingParams(max_tokens=70, temperature=0, logprobs=0, ignore_eos=True)
    settings = dict(adapters={"tuned": entry.adapter}, max_batch_tokens=16)
    with small_llm(entry.base, **settings) as llm:
        expected = llm.generate(prompts, params, "tuned")
        engine = llm._engine
        num_pages = engine.status().adapter_pages
        num_pages += engine.shards.scheduler_limits.cache.count_pages(90, 16) * 2
        pool_bytes = num_pages * engine.limits.page_bytes
    with small_llm(entry.base, pool_bytes=pool_bytes, **settings) as llm:
        results = llm.generate(prompts, params, "tuned")
        assert llm._engine.status().counters.preemptions > 0
    for result, alone in zip(results, expected, strict=True):
        assert_same(result, alone)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["fp8", "nf4"])
@pytest.mark.parametrize("base", [name for name in BASES if "mxfp4" not in name])
def test_packed_weights_give_the_answers_of_their_values(
    base, quantization, monkeypatch, shards_in_threads
):
    zoo = cached_family_zoo(base, every_case=True)
    adapters = {entry.name: entry.adapter for entry in zoo}
    prompts = [entry.prompts[1].token_ids for entry in zoo]

    def answers(**settings):
        with small_llm(
            zoo.base(base), adapters=adapters, quantization=quantization, **settings
        ) as llm:
            return llm.generate(prompts, GREEDY, list(adapters))

    def unpacked(*arguments, read=RoundedCheckpoint.read_stored):
        stored = read(*arguments)
        return stored.dequantize() if isinstance(stored, Quantized) else stored

    # The narrow matrices of some tiny bases have blocks of 8, or would on two shards.
    results = answers(tensor_parallel=2 if quantization == "fp8" else 1)
    monkeypatch.setattr(RoundedCheckpoint, "read_stored", unpacked)
    for result, expected in zip(results, answers(), strict=True):
        assert_same(result, expected)
    assert results[0].logprobs != pytest.approx(
        zoo.matching(base)[0].prompts[1].reference.logprobs, abs=1e-3
    )


@pytest.mark.slow
@each_base
def test_an_fp8_cache_gives_the_same_answer_however_its_pages_are_shared_out(base, monkeypatch):
    entry = cached_family_zoo(base, every_case=True).matching(base)[0]
    prompts = [prompt.token_ids for prompt in entry.prompts]

    def answers():
        with small_llm(entry.base, adapters={"tuned": entry.adapter}, kv_cache_dtype="fp8") as llm:
            return llm.generate(prompts, GREEDY, "tuned")

    def one_layer_each(layout, shape):
        return [[layer] for layer in layout._groups[shape]]

    results = answers()
    monkeypatch.setattr(PageLayout, "_deal", one_layer_each)
    for result, expected in zip(results, answers(), strict=True):
        assert_same(result, expected)
