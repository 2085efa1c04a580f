"""An FP8 KV cache, against PEFT with a cache that rounds each key and value the same way."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, DynamicCache

from tests.engine.checks import GREEDY, TOLERANCE, small_llm
from tests.zoo import cached_zoo


class RoundingCache(DynamicCache):
    def update(self, keys, values, *arguments, **options):
        rounded = []
        for heads in (keys, values):
            scales = heads.abs().amax(-1, keepdim=True) / 448
            rounded.append((heads / scales).to(torch.float8_e4m3fn).float() * scales)
        return super().update(*rounded, *arguments, **options)


@pytest.mark.parametrize("num_shards", [1, 2])
def test_answers_are_pefts_on_rounded_keys_and_values(num_shards, shards_in_threads):
    entry, prompt = cached_zoo().matching("llama")[0], list(range(10, 50))
    settings = dict(kv_cache_dtype="fp8", tensor_parallel=num_shards, max_batch_tokens=24)
    with small_llm(entry.base, adapters={"a": entry.adapter}, **settings) as llm:
        (cold,), (cached,) = (llm.generate(prompt, GREEDY, "a") for _ in range(2))
    assert cached.num_cached_tokens == 32 and cached.token_ids == cold.token_ids

    base = AutoModelForCausalLM.from_pretrained(entry.base, dtype=torch.float32)
    model, token_ids = PeftModel.from_pretrained(base, entry.adapter), prompt + cold.token_ids

    def score(cache):
        logits = model(torch.tensor([token_ids]), past_key_values=cache).logits[0]
        rows = logits[len(prompt) - 1 : -1].log_softmax(-1)
        return pytest.approx(rows[range(len(rows)), cold.token_ids].tolist(), abs=TOLERANCE)

    assert cold.logprobs == score(RoundingCache()) and cached.logprobs == score(RoundingCache())
    assert cold.logprobs != score(DynamicCache())
