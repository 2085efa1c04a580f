"""The seven kinds of traffic, in process: `python -m benchmarks.traffic OUT.json [LETTER ...]`.

Both engines get the same requests at the same times, and their prefix caches. R and T use one
adapter, so give vLLM `--adapters 1` for them, with which it has its best settings.
"""

import argparse
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from benchmarks import fixtures
from benchmarks.measure import Job, Report
from loramux.bench.traffic import GREEDY, KINDS, Traffic, TrafficRequest, make_traffic


class Engine(Protocol):
    def add(self, name: str, job: Job, sampling: Mapping[str, float]) -> None: ...
    def step(self) -> list[tuple[str, Sequence[int]]]: ...


@dataclass
class Stream:
    request: TrafficRequest
    token_ids: list[int] = field(default_factory=list)
    times_s: list[float] = field(default_factory=list)

    @property
    def job(self) -> Job:
        prompt, output_len, adapter, _ = self.request
        return Job(prompt, output_len, fixtures.adapter_name(adapter))


def run(
    engine: Engine, requests: list[TrafficRequest], sampling: Mapping[str, float]
) -> list[Stream]:
    streams, running = [Stream(request) for request in requests], {}
    unsent, started_s = streams[::-1], time.perf_counter()
    while running or unsent:
        while unsent and unsent[-1].request.arrives_s <= time.perf_counter() - started_s:
            name = f"{started_s}-{len(unsent)}"
            running[name] = unsent.pop()
            engine.add(name, running[name].job, sampling)
        news = engine.step() if running else []
        now_s = time.perf_counter() - started_s
        for name, token_ids in news:
            stream = running[name]
            stream.token_ids += token_ids
            stream.times_s.append(now_s)
            if len(stream.token_ids) == stream.request.output_len:
                del running[name]
    return streams


def measure(engine: Engine, traffic: Traffic) -> tuple[dict[str, Any], list[Stream]]:
    run(engine, traffic.histories, GREEDY)
    streams = run(engine, traffic.requests, traffic.sampling)
    elapsed_s = max(stream.times_s[-1] for stream in streams)
    figures: dict[str, Any] = {
        "prompt tokens/s": round(sum(len(each.prompt) for each in traffic.requests) / elapsed_s),
        "output tokens/s": round(sum(each.output_len for each in traffic.requests) / elapsed_s),
    }
    if traffic.requests[-1].arrives_s:
        waits = [each.times_s[0] - each.request.arrives_s for each in streams]
        gaps = [(s.times_s[-1] - s.times_s[0]) / (len(s.token_ids) - 1) for s in streams]
        for name, values in (("first token", waits), ("mean gap", gaps)):
            cuts = statistics.quantiles(values, n=100)
            figures[f"{name} ms, p50 and p99"] = [round(1e3 * cuts[i], 1) for i in (49, 98)]
    return figures, streams


def warm_up(engine: Engine, num_adapters: int) -> None:
    """Page in every adapter, and let vLLM compile for odd sizes and for each kind of sampling."""
    short = enumerate(make_traffic("W", 1, seed=-1).requests[:128])
    run(
        engine,
        [r._replace(output_len=2 + i % 8, adapter=i % num_adapters) for i, r in short],
        GREEDY,
    )
    for letter, count in (("L", 1), ("L", 2), ("L", 3), ("L", 8), ("R", 16), ("P", 16)):
        requests, sampling, _ = make_traffic(letter, num_adapters, seed=-count)
        run(engine, [request._replace(output_len=3) for request in requests[:count]], sampling)


def main(report: Report, letters: list[str], num_adapters: int, fp8: bool, with_vllm: bool) -> None:
    model = fixtures.write_model("llama-8b", fixtures.LLAMA_8B)
    folders = fixtures.llama_adapters(range(num_adapters))
    settings = {"quantization": "fp8"} if fp8 else {}
    if with_vllm:
        from benchmarks.vllm_peer import Peer

        room = {"max_model_len": 16384, "kv_cache_memory_bytes": 36 * 2**30}
        engine = Peer(num_adapters, folders, enable_prefix_caching=True, **room, **settings)
    else:
        from benchmarks.ours import Subject
        from benchmarks.output_check import check_sample

        engine = Subject(model, adapters=folders, prefix_cache=True, **settings)
    warm_up(engine, num_adapters)
    sample = []
    for letter in letters:
        report[letter], streams = measure(engine, make_traffic(letter, num_adapters))
        if KINDS[letter].sampling == GREEDY:
            long_enough = [each for each in streams if len(each.token_ids) > 48]
            sample += [(each.job, each.token_ids) for each in long_enough[:2]]
    if sample and not with_vllm:
        engine.close()
        check_sample(report, model, sample, **settings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("letters", nargs="*", default=list(KINDS), help=" ".join(KINDS))
    parser.add_argument("--adapters", type=int, default=64)
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--vllm", action="store_true", help="measure vLLM in place of loramux")
    options = parser.parse_args()
    figures = Report(options.out, *["vllm"] * options.vllm)
    main(figures, options.letters, options.adapters, options.fp8, options.vllm)
