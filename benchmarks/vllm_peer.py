"""vLLM at its best known settings: `python -m benchmarks.vllm_peer OUT.json CASE`.

Each case (uniform, zipf, base, one) needs an engine of its own. The settings: LoRA kernels tuned
for an H100 (`vllm_kernel_configs/`), LoRA on a second stream and on the seven projections only, a
slot for each adapter, and CUDA graphs for mixed steps.
"""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import fixtures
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
from loramux.bench.workload import make_workload

CASES = {  # the traffic, vLLM's slots, and the name of each pass
    "uniform": ("uniform:64", 64, ["W, 64 adapters"]),
    "zipf": ("zipf:1000", 256, ["W, Zipf, first pass", "W, Zipf, second pass"]),
    "base": ("none", 0, ["W, no adapters"]),
    "one": ("uniform:1", 1, ["W, 1 adapter"]),
}
KV_BYTES = 28 * 2**30  # the 256 longest requests of W hold 22 GiB, so none is ever preempted
CAPTURE_SIZES = [1, 2, 4, 8, *range(16, 257, 16), *range(320, 1025, 64)]


class WorkerExtension:
    """vLLM mixes this into the object that holds its model, in the process that runs it."""

    get_model: Callable[[], torch.nn.Module]

    def count_weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.get_model().parameters())

    def clear_biases(self) -> None:
        """Beside vLLM's tiny random weights, its biases would send every token to one expert."""
        for name, weight in self.get_model().named_parameters():
            if name.endswith("bias"):
                weight.data.zero_()


class Peer:
    def __init__(self, num_slots: int, folders: dict[str, Path], **settings: Any) -> None:
        os.environ.update(
            VLLM_NO_USAGE_STATS="1",
            VLLM_HOST_IP="127.0.0.1",
            GLOO_SOCKET_IFNAME="lo",
            VLLM_USE_FLASHINFER_SAMPLER="0",  # greedy decoding never calls it
            VLLM_LORA_ENABLE_DUAL_STREAM=str(int(num_slots != 1)),  # one adapter is faster without
            VLLM_TUNED_CONFIG_FOLDER=str(Path(__file__).with_name("vllm_kernel_configs")),
            VLLM_WORKER_MULTIPROC_METHOD="spawn",
        )
        from vllm import LLM
        from vllm.lora.request import LoRARequest

        lora = dict(
            enable_lora=True,
            max_loras=num_slots,
            max_cpu_loras=1000,
            max_lora_rank=16,
            lora_target_modules=settings.pop("lora_target_modules", list(fixtures.PROJECTIONS)),
        )
        model = fixtures.write_model("llama-8b", fixtures.LLAMA_8B)
        self._llm = LLM(
            **{
                "model": str(model),
                "max_model_len": 2048,
                "enable_prefix_caching": False,
                "kv_cache_memory_bytes": KV_BYTES,
                **settings,
            },
            load_format="dummy",
            worker_extension_cls="benchmarks.vllm_peer.WorkerExtension",
            skip_tokenizer_init=True,
            max_num_seqs=256,
            gpu_memory_utilization=0.1,  # with the KV size given, only a check at start-up
            compilation_config={"cudagraph_capture_sizes": CAPTURE_SIZES},
            **(lora if num_slots else {}),
        )
        self.ask("clear_biases")
        self._adapters = {
            name: LoRARequest(name, number, str(folder))
            for number, (name, folder) in enumerate(folders.items(), 1)
        }

    def ask(self, method: str) -> Any:
        """Call one of `WorkerExtension`'s."""
        return self._llm.collective_rpc(method)[0]

    def __call__(self, jobs: Sequence[Job]) -> list[list[int]]:
        from vllm import SamplingParams

        options = dict(temperature=0, ignore_eos=True, detokenize=False)
        results = self._llm.generate(
            [{"prompt_token_ids": job.prompt} for job in jobs],
            [SamplingParams(max_tokens=job.output_len, **options) for job in jobs],
            lora_request=[self._adapters[job.adapter] if job.adapter else None for job in jobs],
            use_tqdm=False,
        )
        return [list(result.outputs[0].token_ids) for result in results]

    def add(self, name: str, job: Job, sampling: Mapping[str, float]) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        options = dict(ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.DELTA)
        params = SamplingParams(max_tokens=job.output_len, **options, **sampling)
        prompt, adapter = {"prompt_token_ids": job.prompt}, self._adapters[job.adapter]
        self._llm.llm_engine.add_request(name, prompt, params, lora_request=adapter)

    def step(self) -> list[tuple[str, Sequence[int]]]:
        return [(out.request_id, out.outputs[0].token_ids) for out in self._llm.llm_engine.step()]

    def warm_up(self, adapters: Sequence[str | None]) -> None:
        """Fill the slots, and have Triton compile for odd sizes and those beyond the graphs."""
        jobs = enumerate(workload("none", count=128, seed=1))
        self([Job(job.prompt, 2 + i % 8, adapters[i % len(adapters)]) for i, job in jobs])
        for length in (1100, 1104, 1537, 2000):
            self(short_prompts(adapters[:1], 2, length))

    def throughput(self, traffic: str) -> float:
        jobs = workload(traffic)
        return tokens_per_s(jobs, timed(self, jobs)[0])


def main(report: Report, case: str) -> None:
    traffic, num_slots, passes = CASES[case]
    folders = fixtures.llama_adapters(request.adapter for request in make_workload(traffic))
    # Under a name of its own, so that it is no help to the first pass.
    spare = {"spare": next(iter(folders.values()))} if case == "zipf" else {}
    started_s = time.perf_counter()
    peer = Peer(num_slots, folders | spare)
    report[f"start-up with {num_slots} slots, s"] = round(time.perf_counter() - started_s, 1)
    peer.warm_up(list(spare or folders) or [None])

    for row in passes:
        report[row] = peer.throughput(traffic)
    if case == "uniform":
        for size in DECODE_BATCHES:
            report[f"decode ms, batch {size}"] = decode_step_ms(peer, list(folders)[:size])


if __name__ == "__main__":
    main(Report(Path(sys.argv[1]), "vllm"), sys.argv[2])
