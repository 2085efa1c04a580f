"""Answers stay right while adapters and KV compete for a small pool."""

import shutil
from collections import defaultdict

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from loramux import AdapterError, LoramuxError, SamplingParams, SettingsError
from loramux.adapters.ref import AdapterRef
from loramux.engine.messages import Request
from tests.engine.checks import GREEDY, assert_matches_peft, assert_same, run_to_end, small_llm
from tests.zoo import cached_zoo, save_random_adapter

PAGE_BYTES = 3 * 2 * 2 * 16 * 16 * 4  # the zoo's Llama in float32
LONG_PROMPT = list(range(10, 210))


def tight_llm(num_pages, **settings):
    llm = small_llm(cached_zoo().base("llama"), pool_bytes=num_pages * PAGE_BYTES, **settings)
    llm._engine.overlaps = True
    llm._engine.shards.local.pool.fill_(torch.nan)
    return llm


def request(name, entry, prompt, params=GREEDY):
    ref = entry and AdapterRef(entry.name, str(entry.adapter))
    return Request(id=name, prompt_token_ids=prompt, params=params, adapter=ref)


def test_more_adapters_than_fit_with_chunking_and_eviction_from_both_tiers():
    entries = [entry for entry in cached_zoo().matching("llama") if entry.name != "rank_256"]
    with tight_llm(80, max_batch_tokens=24, host_cache_bytes="300KiB") as llm:
        assert_matches_peft(llm, entries)
        status = llm._engine.status()
    assert status.counters.adapter_evictions > 10
    assert len(status.host_versions) < 10


def test_a_small_adapter_inherits_nothing_from_the_large_one_before_it(tmp_path):
    zoo = cached_zoo()
    large = save_random_adapter(zoo.base("llama"), tmp_path, target_modules="all-linear", r=64)
    with tight_llm(118) as llm:
        llm.load_adapter("large", large)
        llm.generate([5, 6], GREEDY, "large")
        assert_matches_peft(llm, [zoo["rank_7"]])
        assert llm._engine.status().counters.adapter_evictions == 1


def test_preemption_changes_neither_greedy_nor_seeded_answers():
    entry = cached_zoo()["only_v_proj"]
    prompts = [LONG_PROMPT[start : start + 9] for start in range(6)]
    options = dict(max_tokens=60, logprobs=0, ignore_eos=True, frequency_penalty=0.3)
    params = [SamplingParams(temperature=seed % 2, seed=seed, **options) for seed in range(6)]
    results, preemptions = [], []
    for num_pages in (16, 200):
        with tight_llm(num_pages) as llm:
            llm.load_adapter("tuned", entry.adapter)
            results.append(llm.generate(prompts, params, "tuned"))
            preemptions.append(llm._engine.status().counters.preemptions)
    assert preemptions[0] > 0 == preemptions[1]
    for squeezed, roomy in zip(*results, strict=True):
        assert_same(squeezed, roomy)


def test_prefixes_are_reused_within_a_version_and_never_across_a_swap(tmp_path):
    zoo = cached_zoo()
    first, second = zoo["llama_all_linear"].adapter, zoo["patterns"].adapter
    with tight_llm(300, prefix_cache=False) as cold:
        cold.load_adapters({"first": first, "second": second})
        expected = cold.generate([LONG_PROMPT] * 3, GREEDY, [None, "first", "second"])
    assert len({tuple(result.token_ids) for result in expected}) == 3

    with tight_llm(300) as llm:
        for folder, reference in zip([None, first, second], expected, strict=True):
            if folder:
                llm.load_adapter("policy", shutil.copytree(folder, tmp_path, dirs_exist_ok=True))
            for num_cached_tokens in (0, 192):
                (result,) = llm.generate(LONG_PROMPT, GREEDY, folder and "policy")
                assert result.num_cached_tokens == num_cached_tokens
                assert_same(result, reference)


def test_aborts_at_every_stage_return_every_page_and_disturb_nobody():
    zoo = cached_zoo()
    entries, witness = [zoo["rank_3"], zoo["rank_64"]], zoo["rank_7"]
    long = GREEDY.model_copy(update={"max_tokens": 200})
    with tight_llm(200, max_batch_tokens=32) as llm:
        engine = llm._engine
        for num_steps in range(0, 24, 2):
            engine.add(request("victim", entries[num_steps // 2 % 2], LONG_PROMPT, long))
            engine.add(request("witness", witness, witness.prompts[2].token_ids))
            early = [output for _ in range(num_steps) for output in engine.step()]
            engine.abort("victim")
            late = run_to_end(engine)
            assert "victim" not in late
            seen = [out for out in early if out.request_id == "witness"] + late.get("witness", [])
            assert [out.token_id for out in seen] == witness.prompts[2].reference.token_ids
        assert engine.status().counters.adapter_reads == 3
        for entry in (*entries, witness):
            engine.forget(entry.name)
        status = engine.status()
        assert (status.free_pages, status.host_cache_bytes) == (200, 0)


def test_a_vanished_adapter_and_nan_logits_fail_only_their_own_requests(tmp_path):
    entry = cached_zoo()["rank_3"]
    prompt = entry.prompts[1]
    poison = torch.full((40, 128), torch.nan)
    with tight_llm(12) as llm:
        engine = llm._engine
        gone = AdapterRef("gone", str(tmp_path / "gone"))
        engine.add(Request(id="gone", prompt_token_ids=[5], params=GREEDY, adapter=gone))
        engine.add(
            Request(id="nan", prompt_token_ids=[0] * 40, params=GREEDY, prompt_embeddings=poison)
        )
        for number in range(4):
            engine.add(request(str(number), entry, prompt.token_ids))
        outputs = run_to_end(engine)
    assert isinstance(outputs.pop("gone")[-1].error, AdapterError)
    assert "not finite" in str(outputs.pop("nan")[-1].error)
    tokens = [[output.token_id for output in own] for own in outputs.values()]
    assert tokens == [prompt.reference.token_ids] * 4


def test_a_pool_too_small_for_the_length_asked_for_stops_start_up():
    with pytest.raises(SettingsError, match=r"holds 64 tokens.*100"):
        tight_llm(4, max_model_len=100)


def test_a_token_that_turns_nan_does_not_spoil_the_cached_pages_before_it():
    prefix, poison = LONG_PROMPT[:40], 7
    with tight_llm(40) as llm:
        (expected,) = llm.generate(prefix, GREEDY)
    with tight_llm(40) as llm:
        llm._engine.shards.local.runner._model.embedding.weight[poison] = torch.nan
        with pytest.raises(LoramuxError, match="not finite"):
            llm.generate([*prefix, poison, 8], GREEDY)
        (result,) = llm.generate(prefix, GREEDY)
    assert result.num_cached_tokens == 32
    assert_same(result, expected)


def test_adapters_that_alternate_on_a_long_prefix_with_cancels_match_peft():
    zoo = cached_zoo()
    entries = [None, zoo["llama_all_linear"], zoo["patterns"]]
    model = AutoModelForCausalLM.from_pretrained(zoo.base("llama"), dtype=torch.float32)
    model = PeftModel.from_pretrained(model, entries[1].adapter, "first")
    model.load_adapter(entries[2].adapter, "second")
    expected = model.generate(
        input_ids=torch.tensor([LONG_PROMPT] * 3),
        adapter_names=["__base__", "first", "second"],
        max_new_tokens=GREEDY.max_tokens,
        do_sample=False,
        eos_token_id=None,
    )[:, len(LONG_PROMPT) :].tolist()
    assert len(set(map(tuple, expected))) == 3

    with tight_llm(160, max_batch_tokens=24) as llm:
        engine, tokens = llm._engine, defaultdict(list)
        for number in range(100):
            if number < 30:
                engine.add(request(str(number), entries[number % 3], LONG_PROMPT))
            if number % 4 == 3:
                engine.abort(str(number - 3))
            for output in engine.step():
                tokens[int(output.request_id)].append(output.token_id)
        for name, outputs in run_to_end(engine).items():
            tokens[int(name)] += [output.token_id for output in outputs]
        assert engine.status().counters.cached_prompt_tokens > 20 * 100
    for number in range(30):
        assert tokens[number] == expected[number % 3][: None if number % 4 else len(tokens[number])]
