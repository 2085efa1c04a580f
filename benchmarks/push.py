"""A trainer's pushes of tensors through the Ray handle, under workload R. `served.py` runs it.

It prints, for each push, the seconds until it returned and until the new version's first token.
"""

import asyncio
import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import ray.serve
from safetensors.torch import load_file

from benchmarks import fixtures
from loramux.bench.load_generator import run_load
from loramux.bench.traffic import make_traffic

NUM_PUSHES, PAUSE_S = 4, 1.0
FIRST_SEAT_S = 6.5
"""R fills every seat until its shortest rollouts have ended."""


def roll_out(url: str) -> None:
    traffic, name = make_traffic("R", 1), fixtures.adapter_name(0)
    requests = [(name, each.prompt, each.output_len) for each in traffic.requests]
    asyncio.run(run_load(url, requests, sampling=traffic.sampling))


def main(url: str) -> None:
    ray.init(address="auto", log_to_driver=False)
    handle = ray.serve.get_app_handle("loramux")
    folder = fixtures.llama_adapters([0])[fixtures.adapter_name(0)]
    config = json.loads((folder / "adapter_config.json").read_bytes())
    tensors = load_file(folder / "adapter_model.safetensors")

    def push() -> list[float]:
        for tensor in tensors.values():
            tensor.mul_(0.99)
        started_s = time.perf_counter()
        version = handle.load_adapter_tensors.remote("policy", config, tensors).result()
        loaded_s = time.perf_counter()
        reply = handle.generate.remote(list(range(256)), adapter="policy", max_tokens=1).result()
        if reply.adapter_version != version:
            raise RuntimeError("An older version answered")
        return [round(moment_s - started_s, 3) for moment_s in (loaded_s, time.perf_counter())]

    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        has_started = pool.submit(time.sleep, 0)
        push()
        has_started.result()
        rollouts, times_s = pool.submit(roll_out, url), []
        for pause_s in [FIRST_SEAT_S] + [PAUSE_S] * (NUM_PUSHES - 1):
            time.sleep(pause_s)
            times_s.append(push())
        if rollouts.done():
            raise RuntimeError("The rollouts ended before the pushes did")
        rollouts.result()
    print(json.dumps(times_s))


if __name__ == "__main__":
    main(sys.argv[1])
