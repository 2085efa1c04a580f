"""With `deterministic`, a request has one set of bits however the work around it is arranged."""

import random

import pytest
import torch

from loramux import SamplingParams
from tests.engine.checks import assert_matches_peft, small_llm
from tests.zoo import cached_zoo
from tests.zoo.families import BASES, cached_family_zoo

HAS_GPU = torch.cuda.is_available()
SAMPLINGS = [
    dict(temperature=0),
    dict(temperature=0.8, top_p=0.9),
    dict(temperature=1.2, top_k=20, repetition_penalty=1.1, frequency_penalty=0.2),
]


def draw_jobs(names, count, longest):
    rng, jobs = random.Random(0), []
    for seed in range(count):
        prompt = [rng.randrange(10, 300) for _ in range(rng.randint(1, longest))]
        options = dict(seed=seed, logprobs=3, ignore_eos=True, **rng.choice(SAMPLINGS))
        params = SamplingParams(max_tokens=rng.randint(1, 6), **options)
        jobs.append((prompt, params, rng.choice([None, *names])))
    return jobs


def bits(result):
    return result.token_ids, result.logprobs, result.top_logprobs


def count_changed(llm, jobs, scores_prompts=True):
    """How many answers differ from the first in small shuffled batches, or scored as prompts."""
    first, changed = llm.generate(*zip(*jobs, strict=True)), set()
    rng, order = random.Random(1), list(range(len(jobs)))
    rng.shuffle(order)
    while order:
        batch = [order.pop() for _ in range(min(rng.choice([1, 2, 5, 30]), len(order)))]
        again = llm.generate(*zip(*(jobs[i] for i in batch), strict=True))
        changed |= {i for i, each in zip(batch, again, strict=True) if bits(each) != bits(first[i])}
    if scores_prompts:
        texts = [job[0] + result.token_ids for job, result in zip(jobs, first, strict=True)]
        scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
        for i, scored in enumerate(llm.generate(texts, scoring, [job[2] for job in jobs])):
            logprobs = [chosen for chosen, _ in scored.prompt_logprobs[len(jobs[i][0]) :]]
            changed |= {i} if logprobs != first[i].logprobs else set()
    return len(changed)


def check(zoo, base, count, deterministic=True, **settings):
    # An activated adapter's start is found in the prompt, which scoring makes longer.
    entries = [entry for entry in zoo.matching(base) if "alora" not in entry.name]
    adapters = {entry.name: entry.adapter for entry in entries}
    settings = dict(dtype="bfloat16" if HAS_GPU else "float32", max_batch_tokens=50) | settings
    jobs = draw_jobs(list(adapters), *((120, 150) if HAS_GPU and count < 120 else (count, 36)))
    with small_llm(
        zoo.base(base), adapters=adapters, deterministic=deterministic, **settings
    ) as llm:
        num_changed = count_changed(llm, jobs, "logprobs_mode" not in settings)
        assert llm._engine.status().counters.cached_prompt_tokens
    return num_changed


def test_bits_change_without_it():
    assert check(cached_zoo(), "llama", 10, deterministic=False) > 0


@pytest.mark.parametrize(
    "settings",
    [
        {},
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (
                dict(logprobs_mode="processed_logprobs"),
                dict(speculation="always"),
                dict(quantization="fp8", kv_cache_dtype="fp8"),
                dict(quantization="nf4"),
                dict(tensor_parallel=4),
                dict(tensor_parallel=2, lora_sharding="full"),
            )
        ),
    ],
    ids=str,
)
def test_every_form_of_adapter_keeps_its_bits(settings, shards_in_threads):
    assert check(cached_zoo(), "llama", 10, **settings) == 0


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_thousand_requests_keep_their_bits():
    assert check(cached_zoo(), "llama", 1000) == 0


@pytest.mark.slow
@pytest.mark.parametrize("base", BASES)
def test_every_family_keeps_its_bits(base, monkeypatch):
    monkeypatch.setattr("loramux.engine.scheduling.snapshots.INTERVAL_BLOCKS", 1)
    assert check(cached_family_zoo(base), base, 8) == 0


def test_the_answers_are_still_pefts():
    entries = cached_zoo().matching("llama")[:: 1 if HAS_GPU else 16]
    with small_llm(entries[0].base, deterministic=True) as llm:
        assert_matches_peft(llm, entries)
