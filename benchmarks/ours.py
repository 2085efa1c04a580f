"""loramux on an 8B Llama's shape, in process: `python -m benchmarks.ours OUT.json [CASE ...]`."""

import gc
import itertools
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import fixtures
from benchmarks.fixtures import LLAMA_8B, ROOT, llama_adapters, write_adapters
from benchmarks.measure import (
    DECODE_BATCHES,
    Job,
    Report,
    decode_step_ms,
    short_prompts,
    timed,
    tokens_per_s,
    workload,
)
from benchmarks.output_check import Sample, check_sample
from loramux import LLM, SamplingParams
from loramux.adapters.ref import AdapterRef
from loramux.bench.workload import make_workload
from loramux.engine.messages import Request


class Subject:
    """An `LLM` as the benchmarks drive it."""

    def __init__(self, model: Path, **settings: Any) -> None:
        self.llm = LLM(model, **fixtures.SETTINGS | settings)
        self.engine = self.llm._engine
        gc.freeze()  # as a server's replica does, and vLLM

    def __call__(self, jobs: Sequence[Job], **sampling: Any) -> list[list[int]]:
        options = {"temperature": 0, "ignore_eos": True, **sampling}
        params = [SamplingParams(max_tokens=job.output_len, **options) for job in jobs]
        prompts, _, adapters = zip(*jobs, strict=True)
        results = self.llm.generate(prompts, params, adapters, progress=False)
        return [result.token_ids for result in results]

    def add(self, name: str, job: Job, sampling: Mapping[str, float]) -> None:
        params = SamplingParams(max_tokens=job.output_len, ignore_eos=True, **sampling)
        adapter, _ = self.llm._resolve(job.adapter)
        self.engine.add(
            Request(id=name, prompt_token_ids=job.prompt, params=params, adapter=adapter)
        )

    def step(self) -> list[tuple[str, Sequence[int]]]:
        outputs = self.engine.step()
        if error := next((output.error for output in outputs if output.error), None):
            raise error
        return [(output.request_id, (output.token_id,)) for output in outputs]

    def close(self) -> None:
        self.llm.close()
        del self.engine
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()


class Benchmark:
    """Each public method is a case."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.model = fixtures.write_model("llama-8b", LLAMA_8B)
        started_s = time.perf_counter()
        self.subject = Subject(self.model)
        report["start-up, s"] = round(time.perf_counter() - started_s, 1)
        self.sample: Sample = []

    def zipf(self) -> None:
        """First, so that no adapter has been seen."""
        folders = llama_adapters(request.adapter for request in make_workload("zipf:1000"))
        jobs, started_s = workload("zipf:1000"), time.perf_counter()
        self.subject.llm.load_adapters(folders)
        self.report["registering the Zipf adapters, s"] = round(time.perf_counter() - started_s, 2)
        timed(self.subject, jobs)
        self.report["W, Zipf, first pass"] = tokens_per_s(jobs, time.perf_counter() - started_s)
        self.report["W, Zipf, second pass"] = self._throughput(jobs)

    def uniform(self) -> None:
        self._load(llama_adapters(range(64)))
        self.report["W, no adapters"] = self._throughput(workload("none"))
        self.report["W, 1 adapter"] = self._throughput(workload("uniform:1"))
        self.report["W, 64 adapters"] = self._throughput(workload("uniform:64"))

    def decode(self) -> None:
        names = self._load(llama_adapters(range(64)))
        for size in DECODE_BATCHES:
            self.report[f"decode ms, batch {size}"] = decode_step_ms(self.subject, names[:size])
            base_ms = decode_step_ms(self.subject, [None] * size)
            self.report[f"decode ms, batch {size}, no adapters"] = base_ms

    def sampling(self) -> None:
        self._load(llama_adapters(range(64)))
        jobs = workload("uniform:64")
        elapsed_s, _ = timed(lambda jobs: self.subject(jobs, temperature=0.8, top_p=0.95), jobs)
        self.report["W, 64 adapters, temperature 0.8 and top-p 0.95"] = tokens_per_s(
            jobs, elapsed_s
        )

    def ranks(self) -> None:
        def load(lora_rank: int, count: int, first: int = 0) -> list[str]:
            names = [f"rank-{lora_rank}-{number}" for number in range(first, first + count)]
            return self._load(
                write_adapters(ROOT / "llama-8b" / "ranks", LLAMA_8B, names, lora_rank)
            )

        for lora_rank in (8, 16, 64):
            before = self.subject.engine.status().adapter_pages
            (name,) = load(lora_rank, 1, first=64)
            pages = self.subject.engine.status().adapter_pages - before
            own_bytes = (
                (ROOT / "llama-8b/ranks" / name / "adapter_model.safetensors").stat().st_size
            )
            ratio = pages * self.subject.engine.limits.page_bytes / own_bytes
            self.report[f"pool bytes over file bytes, rank {lora_rank}"] = round(ratio, 3)
        small, large = load(8, 64), load(256, 1)
        self.report["decode ms, 64 of rank 8"] = decode_step_ms(self.subject, small)
        mixed_ms = decode_step_ms(self.subject, small[1:] + large)
        self.report["decode ms, 63 of rank 8 and one of 256"] = mixed_ms

    def catalogue(self) -> None:
        """In an engine of its own, since this one may have hundreds registered."""
        self.subject.close()
        started_s = time.perf_counter()
        self.subject = Subject(self.model)
        self.report["start-up with kernels cached, s"] = round(time.perf_counter() - started_s, 1)
        self._load(llama_adapters(range(5)))
        jobs = workload("uniform:5", count=128)
        self.report["128 of W, 5 adapters registered"] = self._throughput(jobs)
        names, one_layer = (f"idle-{i}" for i in range(1995)), LLAMA_8B | {"num_hidden_layers": 1}
        idle = write_adapters(ROOT / "llama-8b" / "idle", one_layer, names, 1, ["k_proj"])
        self.subject.llm.load_adapters(idle)
        self.report["128 of W, 2,000 adapters registered"] = self._throughput(jobs)

    def cold(self) -> None:
        """The same arrivals twice: with adapters that are only on disk, and then resident."""
        folders = list(llama_adapters(range(64)).values())
        refs = [AdapterRef(f"unseen-{index}", str(folder)) for index, folder in enumerate(folders)]
        self._gaps_ms(refs[:16], refs[:1])
        for state in ("cold", "resident"):
            gaps = self._gaps_ms(refs[:16], refs[16:])
            p99 = statistics.quantiles(gaps, n=100)[-1]
            self.report[f"p99 gap ms, {state} adapters arriving"] = round(p99, 2)

    def long(self) -> None:
        (name,) = self._load(llama_adapters([0]))
        jobs = short_prompts([name], 1, length=16000)
        self.report["16,000-token prompt, s"] = round(timed(self.subject, jobs)[0], 3)
        self.report["decode ms after it"] = decode_step_ms(self.subject, [name], length=16000)
        prefill = self._attention_ms(jobs)
        both = self._attention_ms(short_prompts([name], 17, length=16000))
        self.report["attention in that prompt, s"] = round(prefill / 1e3, 3)
        self.report["attention in a decode step after it, ms"] = round((both - prefill) / 16, 3)

    def check(self) -> None:
        """Last, since it closes the engine."""
        self.subject.close()
        check_sample(self.report, self.model, self.sample)

    def _load(self, folders: dict[str, Path]) -> list[str]:
        """Register adapters and page them in."""
        known = self.subject.llm.adapters
        self.subject.llm.load_adapters(
            {name: folders[name] for name in folders if name not in known}
        )
        self.subject(short_prompts(list(folders), 2))
        return list(folders)

    def _throughput(self, jobs: list[Job]) -> float:
        elapsed_s, outputs = timed(self.subject, jobs)
        versions = self.subject.llm.adapters
        used = {job.adapter: versions[job.adapter] for job in jobs if job.adapter}
        if len(self.subject.engine.status().pool_versions & set(used.values())) != len(used):
            raise RuntimeError(f"The {len(used)} adapters were not all different and resident")
        self.sample += [
            (job, out) for job, out in zip(jobs, outputs, strict=True) if len(out) > 64
        ][::150]
        return tokens_per_s(jobs, elapsed_s)

    def _gaps_ms(self, warm: list[AdapterRef], arriving: list[AdapterRef]) -> list[float]:
        """Run 64 streams while one short request arrives every eighth step."""
        engine = self.subject.engine

        def add(name: str, ref: AdapterRef, max_tokens: int) -> None:
            params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
            prompt = list(range(100, 228))
            engine.add(Request(id=name, prompt_token_ids=prompt, params=params, adapter=ref))

        for stream in range(64):
            add(f"warm-{stream}", warm[stream % len(warm)], 8 * len(arriving) + 48)
        times_s, pending = [], list(arriving)
        while engine.has_work:
            if any(output.request_id == "warm-0" for output in engine.step()):
                times_s.append(time.perf_counter())
                if pending and len(times_s) >= 16 and len(times_s) % 8 == 0:
                    add(f"new-{len(pending)}", pending.pop(), 16)
        return [1e3 * (b - a) for a, b in itertools.pairwise(times_s[16:])]

    def _attention_ms(self, jobs: list[Job]) -> float:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.subject(jobs)
        # Prefill and decode attention run side by side, so their spans must not simply be added.
        spans = [event.time_range for event in profile.events() if "attention" in event.name]
        total_us = counted_until_us = 0.0
        for start_us, end_us in sorted((span.start, span.end) for span in spans):
            total_us += max(end_us - max(start_us, counted_until_us), 0)
            counted_until_us = max(counted_until_us, end_us)
        return total_us / 1e3


CASES = [name for name in vars(Benchmark) if not name.startswith("_")]

if __name__ == "__main__":
    benchmark = Benchmark(Report(Path(sys.argv[1]), "transformers"))
    for case in sys.argv[2:] or CASES:
        getattr(benchmark, case)()
    benchmark.subject.close()
