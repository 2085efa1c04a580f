"""A quantised base on a GPU: `python -m benchmarks.quantized OUT.json CASE [--vllm]`.

Each case (16-bit, fp8, int4, 70b) needs an engine of its own.
"""

import argparse
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks import fixtures
from benchmarks.fixtures import LLAMA_8B, LLAMA_70B, adapter_name
from benchmarks.measure import (
    DECODE_BATCHES,
    Generate,
    Job,
    Report,
    decode_step_ms,
    timed,
    tokens_per_s,
)
from loramux.bench.traffic import make_traffic

_INT4 = dict(quant_method="gptq", bits=4, group_size=128, sym=True, desc_act=False)
# Without this list, vLLM learns which layers are quantised from the files, and finds none.
_INT4["modules_in_block_to_quantize"] = [list(fixtures.PROJECTIONS)]


class Case(NamedTuple):
    config: dict[str, Any]
    settings: dict[str, Any]
    traffic: str = "W"
    num_adapters: int = 64


CASES = {
    "16-bit": Case(LLAMA_8B, {}),
    "fp8": Case(LLAMA_8B, {"quantization": "fp8"}),
    "int4": Case(LLAMA_8B | {"quantization_config": _INT4}, {}),
    "70b": Case(
        LLAMA_70B | {"quantization_config": _INT4},
        {"max_batch_tokens": 1024},
        "128 of W",
        num_adapters=16,
    ),
}


def draw_jobs(kind: str, num_adapters: int, seed: int = 0) -> list[Job]:
    """`kind` is a letter, or the first few of one, as in "128 of W"."""
    count, _, letter = kind.rpartition(" of ")
    requests = make_traffic(letter, num_adapters, seed).requests[: int(count) if count else None]
    return [Job(each.prompt, each.output_len, adapter_name(each.adapter)) for each in requests]


def start_ours(report: Report, model: Path, case: Case, folders: dict[str, Path]) -> Generate:
    from benchmarks.ours import Subject
    from loramux.engine.worker import sizing

    def count_pages(*arguments: Any, original: Any = sizing.count_pages) -> int:
        report["weights, GB"] = round(torch.cuda.memory_allocated() / 1e9, 2)
        report["peak while loading, GB"] = round(torch.cuda.max_memory_allocated() / 1e9, 2)
        return original(*arguments)

    with mock.patch.object(sizing, "count_pages", count_pages):  # it follows the weights' loading
        return Subject(model, adapters=folders, **case.settings)


def start_vllm(report: Report, model: Path, case: Case, folders: dict[str, Path]) -> Generate:
    from benchmarks.vllm_peer import Peer

    peer = Peer(len(folders), folders, model=str(model), max_model_len=8192, **case.settings)
    report["weights, GB"] = round(peer.ask("count_weight_bytes") / 1e9, 2)
    return peer


def main(report: Report, name: str, with_vllm: bool) -> None:
    case = CASES[name]
    names = [adapter_name(number) for number in range(case.num_adapters)]
    shape = fixtures.ROOT / ("llama-70b" if name == "70b" else "llama-8b")
    folders = fixtures.write_adapters(shape / "adapters", case.config, names)
    model, started_s = fixtures.write_model(name, case.config), time.perf_counter()
    generate = (start_vllm if with_vllm else start_ours)(report, model, case, folders)
    report["start-up, s"] = round(time.perf_counter() - started_s, 1)

    # Page in every adapter, and let vLLM compile for odd sizes and those beyond its graphs.
    short = enumerate(draw_jobs("W", 1, seed=-1)[: 2 * len(names)])
    generate([Job(job.prompt, 2 + i % 8, names[i % len(names)]) for i, job in short])
    for count in (1, 2, 3, 8) if name != "70b" else ():
        generate([job._replace(output_len=3) for job in draw_jobs("L", len(names), -count)[:count]])

    for size in DECODE_BATCHES:
        if size <= len(names):
            report[f"decode ms, batch {size}"] = decode_step_ms(generate, names[:size])
    jobs = draw_jobs(case.traffic, len(names))
    report[f"{case.traffic}, output tokens/s"] = round(tokens_per_s(jobs, timed(generate, jobs)[0]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--vllm", action="store_true", help="measure vLLM in place of loramux")
    options = parser.parse_args()
    main(Report(options.out, *["vllm"] * options.vllm), options.case, options.vllm)
