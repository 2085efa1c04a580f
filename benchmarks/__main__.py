"""Run every benchmark that this machine can: `python -m benchmarks [FOLDER] [--only REGEX]`.

Each case has a process of its own, and writes its figures to FOLDER as JSON. One that fails does
not stop the others. The README's chart is then drawn from the folder.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import families, quantized, vllm_peer
from benchmarks.chart import draw

# A case is a module, and its arguments after the output file.
ON_A_CPU = ["cold_load", "speculation", "cpu", "accuracy"]
ON_BOTH_ENGINES = [
    *(
        f"traffic {traffic}{precision}"
        for precision in ("", " --fp8")
        for traffic in ("W L C S", "W P R T --adapters=1")
    ),
    "quantized fp8",
    "quantized int4",
    *(f"families {case}" for case in families.CASES),
    "speculation --gpu",
]
ON_A_GPU = [
    *("ours", "served", "experts", "lora_kernels", "rl classify", "rl sleep", "rl deterministic"),
    *dict.fromkeys([*ON_BOTH_ENGINES, *(f"quantized {case}" for case in quantized.CASES)]),
]
ON_VLLM = [
    *(f"vllm_peer {case}" for case in vllm_peer.CASES),
    *(f"{case} --vllm" for case in ON_BOTH_ENGINES),
]


def has_vllm(python: str) -> bool:
    probe = "import importlib.util as u, sys; sys.exit(u.find_spec('vllm') is None)"
    return subprocess.run([python, "-c", probe]).returncode == 0


def name_results(case: str) -> str:
    return re.sub("( --|[ =])", "_", case) + ".json"


def succeeds(case: str, python: str, folder: Path) -> bool:
    module, *arguments = case.split()
    command = [python, "-m", f"benchmarks.{module}", folder / name_results(case), *arguments]
    return subprocess.run(command).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("benchmarks/results"))
    parser.add_argument("--vllm-python", help="a Python that can import vLLM, to measure it too")
    parser.add_argument("--only", default="", help="the cases that match, such as 'traffic'")
    options = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    pythons = dict.fromkeys(ON_A_GPU if has_gpu else ON_A_CPU, sys.executable)
    if options.vllm_python and not has_vllm(options.vllm_python):
        parser.error(f"{options.vllm_python} cannot import vLLM")
    if has_gpu and has_vllm(peer := options.vllm_python or sys.executable):
        pythons |= dict.fromkeys(ON_VLLM, peer)
    cases = [case for case in pythons if re.search(options.only, case)]
    if not cases:
        parser.error(f"no case matches. This machine has: {', '.join(pythons)}")

    failed = [case for case in cases if not succeeds(case, pythons[case], options.folder)]
    if has_gpu:
        draw(options.folder, Path("docs/throughput.svg"))
    if failed:
        sys.exit(f"These cases failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
