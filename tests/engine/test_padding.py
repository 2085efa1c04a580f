"""Padding rows and unwritten memory hold anything, and never reach an answer."""

import pytest

from tests.engine import padding
from tests.engine.checks import assert_matches_peft, small_llm
from tests.zoo import cached_zoo

SHARDED = dict(tensor_parallel=2, lora_sharding="full", max_sequences=7)
each_scratch = pytest.mark.parametrize("with_nan", [True, False], ids=["nan", "noise"])


@each_scratch
def test_sharded_experts_in_padded_batches_match_peft(with_nan, monkeypatch, shards_in_threads):
    zoo = cached_zoo()
    padding.pad_as_graphs_do(monkeypatch)
    padding.fill_scratch(monkeypatch, with_nan)
    with small_llm(zoo.base("granitemoe"), **SHARDED) as llm:
        assert_matches_peft(llm, zoo.matching("granitemoe"))


@pytest.mark.gpu
@each_scratch
def test_sharded_experts_under_real_graphs_match_peft(with_nan, monkeypatch, shards_in_threads):
    zoo = cached_zoo()
    padding.capture_two_shards_in_one_graph(monkeypatch)
    padding.fill_scratch(monkeypatch, with_nan)
    with small_llm(zoo.base("granitemoe"), **SHARDED) as llm:
        assert_matches_peft(llm, zoo.matching("granitemoe"))
        counters = llm._engine.status().counters
    assert counters.graph_steps == counters.steps
