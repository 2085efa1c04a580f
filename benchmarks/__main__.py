"""Run every benchmark that this machine can: `python -m benchmarks [FOLDER]`.

Each writes its figures to FOLDER as JSON, and the README's chart is drawn from them.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import quantized, vllm_peer
from benchmarks.chart import draw


def has_vllm(python: str) -> bool:
    probe = "import importlib.util as u, sys; sys.exit(u.find_spec('vllm') is None)"
    return subprocess.run([python, "-c", probe]).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("benchmarks/results"))
    parser.add_argument("--vllm-python", default=sys.executable, help="one that can import vLLM")
    arguments = parser.parse_args()

    def run(module: str, *cases: str, python: str = sys.executable) -> None:
        output = arguments.folder / f"{'_'.join([module, *cases]).replace('--', '')}.json"
        subprocess.run([python, "-m", f"benchmarks.{module}", output, *cases], check=True)

    run("cold_load")
    run("speculation")
    if not torch.cuda.is_available():
        run("cpu")
        run("accuracy")
        return
    for module in ("ours", "served", "experts", "lora_kernels"):
        run(module)
    for case in quantized.CASES:
        run("quantized", case)
    traffic = [
        (*letters, *precision)
        for letters in ([*"WLCS"], [*"WPRT", "--adapters=1"])
        for precision in ([], ["--fp8"])
    ]
    for case in traffic:
        run("traffic", *case)
    if has_vllm(arguments.vllm_python):
        for case in vllm_peer.CASES:
            run("vllm_peer", case, python=arguments.vllm_python)
        for case in ("fp8", "int4"):
            run("quantized", case, "--vllm", python=arguments.vllm_python)
        for case in traffic:
            run("traffic", *case, "--vllm", python=arguments.vllm_python)
    draw(arguments.folder, Path("docs/throughput.svg"))


main()
