"""Decoding on Qwen3-30B-A3B's shape: `python -m benchmarks.experts OUT.json`."""

import sys
from pathlib import Path
from unittest import mock

import torch

from benchmarks import fixtures
from benchmarks.fixtures import QWEN3_30B_A3B as CONFIG
from benchmarks.measure import Report, copy_bytes_per_s, decode_step_ms, short_prompts
from benchmarks.ours import Subject
from loramux.models.blocks.experts import MixtureOfExperts

BATCH, NUM_ADAPTERS = 32, 8
MEAN_CONTEXT = 168  # of `decode_step_ms`


def write_adapters() -> dict[str, Path]:
    folder, names = fixtures.ROOT / "qwen3-moe" / "adapters", map(str, range(NUM_ADAPTERS))
    return fixtures.write_adapters(folder, CONFIG, names, targets=fixtures.PROJECTIONS[4:])


def count_experts_read(subject: Subject) -> float:
    """How many different experts a layer uses in a decode step, seen in an eager run."""
    counts, route = [], MixtureOfExperts._route

    def counting_route(*arguments: object) -> tuple[torch.Tensor, torch.Tensor]:
        shares, experts = route(*arguments)
        if len(experts) == BATCH:
            counts.append(len(experts.unique()))
        return shares, experts

    with (
        mock.patch.object(MixtureOfExperts, "_route", counting_route),
        mock.patch("loramux.engine.worker.graphs.StepGraphs.find", return_value=None),
    ):
        subject(short_prompts([None] * BATCH, 16))
    return sum(counts) / len(counts)


def step_bytes(experts_read: float) -> float:
    """The least that a step reads: the experts in use, attention's weights, the KV, the head."""
    hidden, head_dim = CONFIG["hidden_size"], CONFIG["head_dim"]
    queries, keys = (
        CONFIG["num_attention_heads"] * head_dim,
        CONFIG["num_key_value_heads"] * head_dim,
    )
    layer = experts_read * 3 * hidden * CONFIG["moe_intermediate_size"]
    layer += hidden * (2 * queries + 2 * keys + CONFIG["num_experts"])
    layer += BATCH * MEAN_CONTEXT * 2 * keys
    return 2 * (CONFIG["num_hidden_layers"] * layer + hidden * CONFIG["vocab_size"])


def main(report: Report) -> None:
    folders, copy_rate = write_adapters(), copy_bytes_per_s()
    model = fixtures.write_model("qwen3-moe", CONFIG)
    subject = Subject(model, max_sequences=BATCH, pool_bytes="15GiB")
    report["decode ms, no adapters"] = decode_step_ms(subject, [None] * BATCH)
    report["experts read in a layer"] = experts_read = round(count_experts_read(subject), 1)
    report["its bytes floor, ms"] = round(1e3 * step_bytes(experts_read) / copy_rate, 2)
    subject.llm.load_adapters(folders)
    adapters = list(folders) * (BATCH // NUM_ADAPTERS)
    report["decode ms, 8 expert adapters"] = decode_step_ms(subject, adapters)
    report["adapters resident"] = len(subject.engine.status().pool_versions)
    subject.close()


if __name__ == "__main__":
    main(Report(Path(sys.argv[1])))
