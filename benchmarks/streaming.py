"""What Ray Serve, the router and HTTP take from an engine's rate. It needs no GPU.

    python -m benchmarks.streaming

Workload W runs on stand-in shards twice: in this process, and streamed as text through the whole
server. Set the variables in docs/operations.md to measure the production set-up.
"""

import argparse
import asyncio
import contextlib
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.stand_in_shards import StandInShards
from loramux import SamplingParams
from loramux.adapters.ref import AdapterRef
from loramux.bench.load_generator import LoadRequest, run_load
from loramux.bench.workload import make_workload
from loramux.config import Settings
from loramux.demo import DEMO_ADAPTERS
from loramux.engine.engine import Engine
from loramux.engine.messages import Request
from loramux_serve import APP_NAME, local_ray

VOCAB_SIZE = 49_152  # of the default model, whose tokenizer the server uses


def measure_in_process(settings: Settings, requests: list[LoadRequest]) -> float:
    engine, num_tokens = Engine(StandInShards(settings)), 0
    for index, (model, prompt, max_tokens) in enumerate(requests):
        params, adapter = SamplingParams(max_tokens=max_tokens), AdapterRef(model, "")
        engine.add(Request(id=str(index), prompt_token_ids=prompt, params=params, adapter=adapter))
    started_at = time.perf_counter()
    while engine.has_work:
        num_tokens += len(engine.step())
    return num_tokens / (time.perf_counter() - started_at)


def count_cpu_seconds() -> Counter[str]:
    """By process, for this one (the load generator) and all of Ray's."""
    seconds: Counter[str] = Counter()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error, IndexError):
            name = Path(process.cmdline()[0]).name.split(":")[-1].split(".")[0]
            seconds[name] += sum(process.cpu_times()[:2])
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--ingress-replicas", type=int, default=1)
    parser.add_argument("--passes", type=int, default=2)
    arguments = parser.parse_args()
    names = list(DEMO_ADAPTERS)
    requests = [
        LoadRequest(names[each.adapter or 0], each.prompt, each.output_len)
        for each in make_workload(f"uniform:{len(names)}", vocab_size=VOCAB_SIZE)
    ]

    local_ray.prepare_environment()
    from ray import serve

    from loramux_serve import build_app

    hook = {
        "worker_process_setup_hook": "benchmarks.stand_in_shards.replace_shards",
        "env_vars": {"PYTHONPATH": str(Path(__file__).parent.parent)},
    }
    with tempfile.TemporaryDirectory() as state_dir, local_ray.private_ray(hook):
        settings = Settings.parse(
            {
                "state_dir": state_dir,
                "device": "cpu",
                "ingress_replicas": arguments.ingress_replicas,
            }
        )
        serve.start(http_options={"host": "127.0.0.1", "port": arguments.port})
        serve.run(build_app(settings), name=APP_NAME)
        in_process = measure_in_process(settings, requests)
        print(f"In process: {in_process:,.0f} tokens/s")
        for _ in range(arguments.passes):
            before = count_cpu_seconds()
            result = asyncio.run(run_load(f"http://127.0.0.1:{arguments.port}", requests))
            busiest = (count_cpu_seconds() - before).most_common(7)
            rate, gap_ms = result.output_tokens_per_s, 1000 * result.chunk_gap_s.p50
            print(f"Over HTTP: {rate:,.0f} tokens/s, {rate / in_process:.0%} of that")
            print(f"  {result.seconds:.1f} s, with chunks {gap_ms:.0f} ms apart. CPU seconds:")
            print("  " + ", ".join(f"{name} {seconds:.1f}" for name, seconds in busiest))
        serve.shutdown()


if __name__ == "__main__":
    main()
