"""loramux beside PEFT's mixed-adapter `generate`, on the CPU: `python -m benchmarks.cpu OUT.json`.

SmolLM2-135M in float32; 16 requests, each with its own rank-16 adapter; 32 tokens in and 32 out.
"""

import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM

from benchmarks import fixtures
from benchmarks.measure import Job, Report, short_prompts, timed, tokens_per_s
from benchmarks.ours import Subject
from loramux.config import DEFAULT_MODEL
from loramux.models.description import ModelDescription


class Peft:
    def __init__(self, folders: dict[str, Path]) -> None:
        base = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
        first, *others = folders
        self._model = peft.PeftModelForCausalLM.from_pretrained(base, folders[first], first)
        for name in others:
            self._model.load_adapter(folders[name], name)

    def __call__(self, jobs: Sequence[Job]) -> list[list[int]]:
        prompts = torch.tensor([job.prompt for job in jobs])
        sequences = self._model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            adapter_names=[job.adapter for job in jobs],
            max_new_tokens=jobs[0].output_len,
            do_sample=False,
            eos_token_id=None,
        )
        return sequences[:, prompts.shape[1] :].tolist()


def main(report: Report) -> None:
    folder = ModelDescription.load(DEFAULT_MODEL).folder
    config = {"head_dim": 64} | json.loads((folder / "config.json").read_text())
    names = [fixtures.adapter_name(number) for number in range(16)]
    folders = fixtures.write_adapters(fixtures.ROOT / "smollm2", config, names)
    ours = Subject(Path(DEFAULT_MODEL), random_weights=False, device="cpu", adapters=folders)
    engines = {"loramux": ours, "PEFT": Peft(folders)}
    jobs, runs = short_prompts(names, 32, length=32), {name: [] for name in engines}
    for generate in engines.values():
        generate(short_prompts(names, 2, length=32))
    for _ in range(3):  # in turns, so that a change in the machine's speed meets both
        for name, generate in engines.items():
            runs[name].append(timed(generate, jobs))
    report["threads"] = torch.get_num_threads()
    for name, own in runs.items():
        report[name] = tokens_per_s(jobs, statistics.median(elapsed_s for elapsed_s, _ in own))
    if runs["loramux"][0][1] != runs["PEFT"][0][1]:
        raise SystemExit("The two engines' tokens differ")


if __name__ == "__main__":
    main(Report(Path(sys.argv[1]), "transformers", "peft"))
