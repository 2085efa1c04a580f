"""The measurements that are made the same way on every engine."""

import json
import random
import statistics
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.fixtures import adapter_name
from loramux.bench.workload import make_workload

DECODE_BATCHES = (1, 16, 64)


class Job(NamedTuple):
    prompt: list[int]
    output_len: int
    adapter: str | None


Generate = Callable[[Sequence[Job]], list[list[int]]]
"""Submits all jobs at once, greedily and past any stop token, and returns their tokens."""


def workload(traffic: str, **options: int) -> list[Job]:
    return [
        Job(prompt, output_len, None if number is None else adapter_name(number))
        for prompt, output_len, number in make_workload(traffic, **options)
    ]


def short_prompts(adapters: Sequence[str | None], output_len: int, length: int = 128) -> list[Job]:
    rng = random.Random(2)
    return [Job([rng.randrange(49000) for _ in range(length)], output_len, a) for a in adapters]


def timed(generate: Generate, jobs: Sequence[Job]) -> tuple[float, list[list[int]]]:
    started_s = time.perf_counter()
    outputs = generate(jobs)
    elapsed_s = time.perf_counter() - started_s
    if [len(output) for output in outputs] != [job.output_len for job in jobs]:
        raise RuntimeError("The engine returned the wrong number of tokens")
    return elapsed_s, outputs


def tokens_per_s(jobs: Sequence[Job], elapsed_s: float) -> float:
    return round(sum(job.output_len for job in jobs) / elapsed_s, 1)


def decode_step_ms(generate: Generate, adapters: Sequence[str | None], length: int = 128) -> float:
    """Subtracting a short generation from a long one cancels the prefill and the set-up."""
    short, long = short_prompts(adapters, 8, length), short_prompts(adapters, 72, length)
    generate(short)
    samples = [timed(generate, long)[0] - timed(generate, short)[0] for _ in range(3)]
    return round(1e3 * statistics.median(samples) / 64, 3)


class Report:
    """Figures by name, written out after each, so that a failure loses none."""

    def __init__(self, path: Path, *packages: str) -> None:
        self._path = path
        self._figures: dict[str, Any] = {
            "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
            "versions": {name: version(name) for name in ("torch", "triton", *packages)},
        }

    def __setitem__(self, name: str, figure: object) -> None:
        print(f"{name}: {figure}", flush=True)
        self._figures[name] = figure
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(json.dumps(self._figures, indent=2) + "\n")


def copy_bytes_per_s() -> float:
    """The GPU's ceiling: bytes read and written by a large copy."""
    from triton.testing import do_bench

    source, target = torch.ones(2, 2**30, dtype=torch.uint8, device="cuda")
    copy_ms = do_bench(lambda: target.copy_(source), return_mode="median")
    return 2 * source.nbytes / copy_ms * 1e3
