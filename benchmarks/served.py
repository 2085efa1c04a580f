"""Workload W as text over HTTP, under `serve run`: `python -m benchmarks.served OUT.json`."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import yaml

from benchmarks import chats, fixtures
from benchmarks.measure import Report, short_prompts, workload
from loramux.bench.load_generator import run_load
from loramux_serve.local_ray import LOOPBACK_ENVIRONMENT, make_ray_home

PRODUCTION = {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_ENABLE_HA_PROXY": "1"}
FOR_A_TRAINER = dict.fromkeys(PRODUCTION, "0") | {
    "RAY_ADDRESS": "auto",
    "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1",
}
START_TIMEOUT_S = 300


@contextmanager
def serve_run(settings: dict[str, Any]) -> Iterator[tuple[str, dict[str, str]]]:
    """Run `serve_config.yaml` with `settings` on a private Ray. Yields its URL and how to join."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = yaml.safe_load((Path(__file__).parent.parent / "serve_config.yaml").read_text())
    config["http_options"]["port"] = port
    with tempfile.TemporaryDirectory() as folder:
        config["applications"][0]["args"] = settings | {"state_dir": f"{folder}/state"}
        Path(folder, "config.yaml").write_text(yaml.safe_dump(config))
        make_ray_home(Path(folder))
        kernel_cache = os.environ.get("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))
        private = {"HOME": folder, "RAY_ADDRESS": "local", "TRITON_CACHE_DIR": kernel_cache}
        environment = os.environ | LOOPBACK_ENVIRONMENT | PRODUCTION | private
        server = subprocess.Popen(["serve", "run", f"{folder}/config.yaml"], env=environment)
        try:
            wait_until_healthy(f"http://127.0.0.1:{port}", server)
            yield f"http://127.0.0.1:{port}", environment | FOR_A_TRAINER
        finally:
            server.send_signal(signal.SIGINT)
            server.wait(60)


def wait_until_healthy(url: str, server: subprocess.Popen[bytes]) -> None:
    deadline_s = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline_s and server.poll() is None:
        try:
            if httpx.get(f"{url}/health").is_success:
                return
        except httpx.TransportError:
            pass
        time.sleep(0.5)
    raise RuntimeError("The server did not start")


def main(report: Report) -> None:
    model = fixtures.write_model("llama-8b-with-text", fixtures.LLAMA_8B)
    fixtures.write_tokenizer(model)
    chats.write_template(model)
    folders = fixtures.llama_adapters(range(64))
    settings = fixtures.SETTINGS | {
        "model": str(model),
        "adapter_dirs": [str(next(iter(folders.values())).parent)],
        "ingress_replicas": 2,
    }
    started_s = time.perf_counter()
    with serve_run(settings) as (url, environment):
        report["start-up of serve run, s"] = round(time.perf_counter() - started_s, 1)
        for jobs in (short_prompts(list(folders) * 4, 4), workload("uniform:64")):
            requests = [(str(job.adapter), job.prompt, job.output_len) for job in jobs]
            result = asyncio.run(run_load(url, requests))
        report["W, 64 adapters, over HTTP"] = round(result.output_tokens_per_s, 1)
        report["its gap between tokens, ms, p50 and p99"] = [
            round(1e3 * gap_s, 1) for gap_s in result.token_gap_s
        ]
        for name, rate in chats.measure(url, model, requests):
            report[f"the same with {name}, and its share"] = [
                round(rate, 1),
                round(rate / result.output_tokens_per_s, 3),
            ]
        (replica,) = httpx.get(f"{url}/v1/status").json()["replicas"]
        if replica["adapters"]["pool"] != len(folders):
            raise RuntimeError(f"The {len(folders)} adapters were not all different and resident")
        command = [sys.executable, "-m", "benchmarks.push", url]
        printed = subprocess.check_output(command, env=environment).splitlines()[-1]
        report["pushes under R: s until loaded, and until the first token"] = json.loads(printed)


if __name__ == "__main__":
    main(Report(Path(sys.argv[1]), "ray"))
