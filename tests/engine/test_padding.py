"""Padding rows and unwritten memory hold anything, and never reach an answer."""

import pytest

from tests.engine import padding
from tests.engine.checks import assert_matches_peft, small_llm
from tests.zoo import cached_zoo

SHARDED = dict(tensor_parallel=2, max_sequences=7)


@pytest.mark.parametrize("lora_sharding", ["full", "replicated"])
def test_sharded_experts_in_padded_batches_match_peft(
    lora_sharding, monkeypatch, shards_in_threads
):
    zoo = cached_zoo()
    padding.pad_as_graphs_do(monkeypatch)
    padding.fill_scratch_with_nan(monkeypatch)
    with small_llm(zoo.base("qwen3_moe"), lora_sharding=lora_sharding, **SHARDED) as llm:
        assert_matches_peft(llm, zoo.matching("qwen3_moe"))


@pytest.mark.gpu
def test_sharded_experts_under_real_graphs_match_peft(monkeypatch, shards_in_threads):
    zoo = cached_zoo()
    padding.capture_two_shards_in_one_graph(monkeypatch)
    padding.fill_scratch_with_nan(monkeypatch)
    with small_llm(zoo.base("qwen3_moe"), lora_sharding="full", **SHARDED) as llm:
        assert_matches_peft(llm, zoo.matching("qwen3_moe"))
        counters = llm._engine.status().counters
    assert counters.graph_steps == counters.steps
