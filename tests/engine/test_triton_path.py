"""The whole engine on the Triton kernels, interpreted, with batches padded as graphs pad them."""

import pytest
import torch

from loramux_kernels import attention_lists
from loramux_kernels.tiles import ONLY_ROW
from tests.engine.checks import GREEDY, TOLERANCE, assert_same, small_llm
from tests.engine.padding import pad_as_graphs_do
from tests.kernels.fixtures import gpu
from tests.zoo import cached_zoo
from tests.zoo.families import cached_family_zoo

FAMILIES = [
    "muse_glimmer",
    "olmo3",
    "gemma2",
    "gemma4_e",
    "gemma4_moe",
    "gpt_oss_mxfp4",
    "qwen3_5",
    "lfm2",
]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs every engine test on this path")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "case", ["tied_embed_lora_ensured", "saved_norms", "experts_only_down", *FAMILIES]
)
def test_interpreted_kernels_match_peft(case, monkeypatch):
    monkeypatch.setattr("loramux.engine.worker.shard.select_kernels", lambda *_: gpu)
    pad_as_graphs_do(monkeypatch)
    entry = cached_family_zoo(case).matching(case)[0] if case in FAMILIES else cached_zoo()[case]
    prompt = entry.prompts[0]
    with small_llm(entry.base) as llm:
        llm.load_adapter(case, entry.adapter)
        (result,) = llm.generate(
            prompt.token_ids, GREEDY.model_copy(update={"max_tokens": 2}), case
        )
    assert result.token_ids == prompt.reference.token_ids[:2]
    assert result.logprobs == pytest.approx(prompt.reference.logprobs[:2], abs=TOLERANCE)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("base", ["gemma2", "olmo3"])
def test_the_gated_expand_of_large_steps_matches_peft(base, monkeypatch):
    launches, launch = [], gpu.expand_and_activate
    monkeypatch.setattr(gpu, "expand_and_activate", lambda *a: launches.append(1) or launch(*a))
    monkeypatch.setattr(gpu, "GATED_EXPAND_ROWS", 1)
    monkeypatch.setattr("loramux.engine.worker.shard.select_kernels", lambda *_: gpu)
    (entry,) = cached_family_zoo(base)
    prompt = entry.prompts[0]
    with small_llm(entry.base, adapters={"tuned": entry.adapter}) as llm:
        (result,) = llm.generate(prompt.token_ids, GREEDY, "tuned")
    assert launches
    assert_same(result, prompt.reference)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_samples_of_one_prompt_read_it_together_and_answer_as_alone(monkeypatch):
    base, prompt = cached_zoo().base("llama"), [10 + i * 7 % 290 for i in range(280)]
    prompts = [[*prompt, 11 + i] for i in range(5)] + [prompt[:40]]
    params = GREEDY.model_copy(update={"max_tokens": 3})
    with small_llm(base, prefix_cache=False) as llm:
        expected = llm.generate(prompts, params)
    sizes, share = [], attention_lists.share_prefixes

    def spy(*arguments):
        sizes.extend(share(*arguments)[:, ONLY_ROW])
        return share(*arguments)

    monkeypatch.setattr(attention_lists, "share_prefixes", spy)
    monkeypatch.setattr("loramux.engine.worker.shard.select_kernels", lambda *_: gpu)
    with small_llm(base) as llm:
        for result, alone in zip(llm.generate(prompts, params), expected, strict=True):
            assert_same(result, alone)
    assert max(sizes) > 1
