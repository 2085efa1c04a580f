"""What speculation gains: `python -m benchmarks.speculation OUT.json [--gpu [--vllm]]`.

It measures real guesses, with SmolLM2 on a CPU. `--gpu` measures speed, at an 8B Llama's shape.
Random weights accept nothing real, so there the guesses are predictions that are right at a stated
rate. The temperature is so high that the seed alone decides the tokens, whatever rounding does.
vLLM has no predictions, so its n-gram drafts are accepted at the same rate by its own setting.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from benchmarks import fixtures, traffic
from benchmarks.measure import Job, Report, short_prompts, workload
from loramux import LLM, Completion, SamplingParams
from loramux.bench.traffic import GREEDY, TrafficRequest
from loramux.config import EngineSettings
from loramux.demo import DEMO_ADAPTERS

NUM_RUNS, OUTPUT_LEN = 3, 256
SHARES_RIGHT = (0.8, 0.0)

EDITS = {
    "Rename the variable `total` to `count` in this code, and give the whole code again.": (
        "def count_words(lines):\n    total = 0\n    for line in lines:\n        for word in "
        "line.split():\n            if word.isalpha():\n                total += 1\n"
        "    return total"
    ),
    "Correct the spelling of this text, and give the whole text again.": (
        "The libary opens at nine in the morning and closes at six in the evening. Visitors may "
        "borow up to five books at a time, and must return them within three weeks."
    ),
    'Change "port" to 9000 in this JSON, and give the whole JSON again.': (
        '{"name": "billing", "host": "localhost", "port": 8000, "retries": 3, "timeout": 30, '
        '"tags": ["internal", "stable"]}'
    ),
}


@contextmanager
def not_speculating(llm: LLM) -> Iterator[None]:
    """As `speculation: off`, without a second engine's start-up."""
    scheduler = llm._engine._scheduler
    speculator, scheduler._speculator = scheduler._speculator, None
    yield
    scheduler._speculator = speculator


def compare(
    llm: LLM, run: Callable[[], list[Completion]], num_runs: int = NUM_RUNS
) -> dict[str, Any]:
    """Plain and speculative runs in turns, each of which starts with nothing learnt."""
    scheduler, seconds = llm._engine._scheduler, {"plain": [], "auto": []}
    for _ in range(num_runs):
        with not_speculating(llm):
            started_s, expected = time.perf_counter(), run()
            seconds["plain"].append(time.perf_counter() - started_s)
        limits = scheduler._limits
        scheduler._speculator = type(scheduler._speculator)(
            limits.drafts, None, llm._engine._counters
        )
        started_s, results = time.perf_counter(), run()
        seconds["auto"].append(time.perf_counter() - started_s)
    num_tokens = sum(len(each.token_ids) for each in results)
    plain_s, auto_s = map(statistics.median, seconds.values())
    pairs = zip(results, expected, strict=True)
    return {
        "tokens": num_tokens,
        "tokens a step": round(
            num_tokens / (num_tokens - sum(r.num_accepted_drafts for r in results)), 2
        ),
        "plain tokens/s": round(num_tokens / plain_s, 1),
        "gain": round(plain_s / auto_s, 3),
        "answers that differ": sum(ours.token_ids != plain.token_ids for ours, plain in pairs),
    }


def measure_real_guesses(report: Report) -> None:
    from examples.train_medusa_heads import write_heads

    if not (heads := fixtures.ROOT / "medusa" / "json").exists():
        write_heads("json", heads)
    rows = yaml.safe_load((Path(__file__).parents[1] / "examples/demo_answers.yaml").read_bytes())
    questions = [row["question"] for row in rows[:12]]  # the heads have seen none of them
    edits = [f"{task}\n\n{text}" for task, text in EDITS.items()]
    adapters = {"lora": DEMO_ADAPTERS["json"], "both": heads}
    with LLM(speculation="auto", device="cpu", adapters=adapters) as llm:

        def one_by_one(texts: list[str], adapter: str | None) -> list[Completion]:
            params = SamplingParams(max_tokens=64, temperature=0)
            chats = ([{"role": "user", "content": text}] for text in texts)
            return [llm.chat(chat, params, adapter, progress=False)[0] for chat in chats]

        report["editing, n-grams"] = compare(llm, partial(one_by_one, edits, None))
        report["json adapter, n-grams"] = compare(llm, partial(one_by_one, questions, "lora"))
        report["json adapter, its heads too"] = compare(llm, partial(one_by_one, questions, "both"))


def generate(
    llm: LLM, jobs: Sequence[Job], predictions: Sequence[list[int]] = ()
) -> list[Completion]:
    options = {"temperature": 1e9, "ignore_eos": True}
    params = [
        SamplingParams(max_tokens=job.output_len, seed=seed, prediction=predicted, **options)
        for seed, (job, predicted) in enumerate(
            zip(jobs, predictions or [[]] * len(jobs), strict=True)
        )
    ]
    prompts, _, adapters = zip(*jobs, strict=True)
    return llm.generate(prompts, params, adapters, progress=False)


def measure_speed(report: Report, llm: LLM, saturating: Sequence[Job]) -> None:
    names, rng = list(llm.adapters), random.Random(0)
    generate(llm, short_prompts(names, 2))  # pages in every adapter
    for size in (1, 16):
        jobs = short_prompts(names[:size], OUTPUT_LEN)
        truths = [result.token_ids for result in generate(llm, jobs)]
        for share in SHARES_RIGHT:
            predictions = [[t if rng.random() < share else t ^ 1 for t in each] for each in truths]
            run = partial(generate, llm, jobs, predictions)
            report[f"batch {size}, {share:.0%} right"] = compare(llm, run)
    report["W, 64 adapters"] = compare(llm, partial(generate, llm, saturating), num_runs=1)


def measure_vllm(report: Report) -> None:
    from benchmarks.vllm_peer import Peer

    share, depth = SHARES_RIGHT[0], EngineSettings().max_draft_tokens
    drafting = {
        "method": "ngram",
        "num_speculative_tokens": depth,
        "prompt_lookup_min": 1,  # so that nearly every step has a draft
        "prompt_lookup_max": 4,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": [share**place for place in range(1, depth + 1)],
    }
    folders = fixtures.llama_adapters(range(16))
    peer = Peer(len(folders), folders, speculative_config=drafting, kv_cache_memory_bytes=2**31)
    for size in (1, 16):
        jobs, samples = short_prompts(list(folders)[:size], OUTPUT_LEN), []
        requests = [TrafficRequest(job.prompt, OUTPUT_LEN, i) for i, job in enumerate(jobs)]
        for _ in range(NUM_RUNS + 1):
            streams = traffic.run(peer, requests, GREEDY)
            samples.append(size * OUTPUT_LEN / max(each.times_s[-1] for each in streams))
        report[f"batch {size}, {share:.0%} right"] = {
            "tokens a step": round(size * OUTPUT_LEN / sum(len(s.times_s) for s in streams), 2),
            "tokens/s": round(statistics.median(samples[1:]), 1),
        }


def measure_ours(report: Report) -> None:
    model, folders = (
        fixtures.write_model("llama-8b", fixtures.LLAMA_8B),
        fixtures.llama_adapters(range(64)),
    )
    settings = fixtures.SETTINGS | {"speculation": "auto"}
    with LLM(model, adapters=folders, **settings) as llm:
        measure_speed(report, llm, workload("uniform:64"))


if __name__ == "__main__":
    if "--vllm" in sys.argv:
        measure_vllm(Report(Path(sys.argv[1]), "vllm"))
    elif "--gpu" in sys.argv:
        measure_ours(Report(Path(sys.argv[1])))
    else:
        measure_real_guesses(Report(Path(sys.argv[1])))
