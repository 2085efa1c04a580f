"""What an RL loop needs, on a GPU: `python -m benchmarks.rl OUT.json [CASE ...]`.

`served.py` has the push of an adapter under load.
"""

import random
import sys
import time
from pathlib import Path

import torch

from benchmarks import fixtures
from benchmarks.measure import (
    DECODE_BATCHES,
    Report,
    decode_step_ms,
    short_prompts,
    timed,
    tokens_per_s,
    workload,
)
from benchmarks.ours import Subject
from benchmarks.quantized import draw_jobs
from loramux import Completion, SamplingParams

NUM_ADAPTERS, NUM_REQUESTS = 64, 1000


def start(**settings: bool) -> Subject:
    folders = fixtures.llama_adapters(range(NUM_ADAPTERS))
    model = fixtures.write_model("llama-8b", fixtures.LLAMA_8B)
    subject = Subject(model, adapters=folders, **settings)
    subject(short_prompts(list(folders), 2))
    return subject


def plain_rate(report: Report, subject: Subject) -> None:
    jobs = workload("uniform:64")
    report["W, 64 adapters"] = tokens_per_s(jobs, timed(subject, jobs)[0])


def classify(report: Report, subject: Subject) -> None:
    jobs, names = draw_jobs("C", NUM_ADAPTERS), list(subject.llm.adapters)
    num_tokens = sum(len(job.prompt) for job in jobs)
    report["C, prompt tokens/s"] = round(num_tokens / timed(subject, jobs)[0])
    judges = [f"judge-{name}" for name in names]
    folder = fixtures.ROOT / "llama-8b" / "classifiers"
    subject.llm.load_adapters(
        fixtures.write_adapters(folder, fixtures.LLAMA_8B, judges, num_labels=4)
    )
    subject.llm.classify([[1, 2, 3]] * len(judges), judges, progress=False)
    prompts, adapters = [job.prompt for job in jobs], [f"judge-{job.adapter}" for job in jobs]
    started_s = time.perf_counter()
    subject.llm.classify(prompts, adapters, progress=False)
    report["its prompts classified, tokens/s"] = round(
        num_tokens / (time.perf_counter() - started_s)
    )


def sleep(report: Report, subject: Subject) -> None:
    """What is held is the whole card's, so nothing else may be running on it."""
    jobs = short_prompts([fixtures.adapter_name(0)], 16)
    expected = subject(jobs)
    for name, level in (("the pool", 0), ("all, the first time", 1), ("all, again", 1)):
        started_s = time.perf_counter()
        subject.llm.sleep(level)
        asleep_s, (free_bytes, total_bytes) = time.perf_counter(), torch.cuda.mem_get_info()
        subject.llm.wake_up()
        if subject(jobs) != expected:
            raise RuntimeError("The tokens changed")
        report[f"giving back {name}"] = {
            "s": round(asleep_s - started_s, 2),
            "GB held": round((total_bytes - free_bytes) / 1e9, 2),
            "s from waking to 16 tokens": round(time.perf_counter() - asleep_s, 2),
        }


def count_changed_bits(subject: Subject) -> dict[str, int]:
    """Requests that share beginnings run at once, then in shuffled batches, then as prompts."""
    rng, names = random.Random(0), list(subject.llm.adapters)[:NUM_ADAPTERS]
    texts = [job.prompt for job in short_prompts(names, 1, length=192)]
    jobs = []
    for seed in range(NUM_REQUESTS):
        which, own = rng.randrange(len(names)), rng.sample(range(256), rng.randint(1, 40))
        params = SamplingParams(max_tokens=8, temperature=1, seed=seed, logprobs=2, ignore_eos=True)
        jobs.append((texts[which][: rng.randrange(192)] + own, params, names[which]))

    def generate(indices: list[int]) -> dict[int, Completion]:
        columns = zip(*(jobs[index] for index in indices), strict=True)
        return dict(zip(indices, subject.llm.generate(*columns, progress=False), strict=True))

    order = list(range(len(jobs)))
    first, again = generate(order), {}
    rng.shuffle(order)
    while order:
        size = min(rng.choice([1, 2, 7, 40, 300]), len(order))
        again |= generate([order.pop() for _ in range(size)])
    whole = [prompt + first[index].token_ids for index, (prompt, _, _) in enumerate(jobs)]
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
    scored = subject.llm.generate(whole, scoring, [name for _, _, name in jobs], progress=False)
    fields = ("token_ids", "logprobs", "top_logprobs")
    return {
        "in another batch": sum(
            any(getattr(first[i], name) != getattr(again[i], name) for name in fields)
            for i in first
        ),
        "scored as a prompt": sum(
            [each.logprob for each in scored[i].prompt_logprobs[-8:]] != first[i].logprobs
            for i in first
        ),
    }


def deterministic(report: Report, subject: Subject) -> None:
    jobs, names = workload("uniform:64"), list(subject.llm.adapters)
    report["W with deterministic"] = tokens_per_s(jobs, timed(subject, jobs)[0])
    for size in DECODE_BATCHES[:2]:
        report[f"its decode ms, batch {size}"] = decode_step_ms(subject, names[:size])
    report[f"of {NUM_REQUESTS:,} requests, those whose bits change"] = count_changed_bits(subject)


def main(report: Report, cases: list[str]) -> None:
    subject = start()
    for name, case in {"deterministic": plain_rate, "classify": classify, "sleep": sleep}.items():
        if name in cases:
            case(report, subject)
    subject.close()
    if "deterministic" in cases:
        deterministic(report, start(deterministic=True, prefix_cache=True))


if __name__ == "__main__":
    main(Report(Path(sys.argv[1])), sys.argv[2:] or ["classify", "sleep", "deterministic"])
