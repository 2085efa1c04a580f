"""On every quantised format, adapters give PEFT's answer on the dequantised base."""

import pytest

from tests.engine.checks import assert_matches_peft, small_llm
from tests.zoo.quantized import BASES, cached_quantized_zoo

QUICK = ("llama-ct_fp8_block", "llama-gptq_desc_act", "llama-nf4_dynamic", "qwen3_moe-awq")
SHARDINGS = [{}, dict(tensor_parallel=2), dict(tensor_parallel=2, lora_sharding="full")]


@pytest.mark.parametrize("sharding", SHARDINGS, ids=["whole", "replicated", "full"])
@pytest.mark.parametrize(
    "base",
    [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in BASES],
)
def test_mixed_batches_match_peft(base, sharding, shards_in_threads):
    zoo = cached_quantized_zoo(base)
    with small_llm(zoo.base(base), **sharding) as llm:
        assert_matches_peft(llm, zoo.matching(base))


@pytest.mark.parametrize("base", ["llama-ct_fp8_block", "llama-gptq_desc_act"])
def test_four_shards_start_inside_blocks_and_stay_exact(base, shards_in_threads):
    """768 inputs over four shards are 192 each, which is one and a half blocks."""
    zoo = cached_quantized_zoo(base)
    with small_llm(zoo.base(base), tensor_parallel=4) as llm:
        assert_matches_peft(llm, zoo.matching(base))
