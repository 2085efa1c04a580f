"""The check that a timed run's greedy tokens are those of the PyTorch references."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import fixtures
from benchmarks.measure import Job, Report
from loramux import LLM, SamplingParams, TokenLogprobs
from loramux_kernels import reference

# In bfloat16 two correct paths differ by rounding, so a greedy token of one may trail the other's
# best by this much. A logit near 4 is rounded to 1/32; a wrong adapter costs whole units.
LOGPROB_TOLERANCE = 0.25

Sample = list[tuple[Job, list[int]]]
Scores = list[list[TokenLogprobs]]
"""For each request, each output token's logprob and the likeliest token's."""


def check_sample(report: Report, model: Path, sample: Sample, **settings: Any) -> None:
    """Score greedy outputs with the reference kernels, and again with the wrong adapters."""
    names = [job.adapter for job, _ in sample]
    wrong_names = [None if name else next(filter(None, names)) for name in names]
    right, wrong = _score(model, sample, settings, names, wrong_names)
    tolerance = LOGPROB_TOLERANCE
    if settings.get("quantization") == "fp8":
        # Rounded activations move every logprob, so the references measure by how much. A token
        # can then trail by its own error and the best token's.
        with mock.patch.object(reference, "multiplies_fp8", return_value=True):
            (rounded,) = _score(model, sample, settings, names)
        tolerance = max(tolerance, 2 * _largest_difference(right, rounded))
        report["logprob shortfall that FP8 activations allow"] = round(tolerance, 3)

    worst, control = max(_shortfalls(right)), min(_shortfalls(wrong))
    report["worst logprob shortfall against the references"] = round(worst, 3)
    report["the same with the wrong adapter, least over requests"] = round(control, 3)
    if not worst <= tolerance < control:
        raise SystemExit("The timed runs' tokens are not the references'")


def _score(
    model: Path, sample: Sample, settings: dict[str, Any], *passes: Sequence[str | None]
) -> list[Scores]:
    """Each pass names an adapter for each request."""
    texts = [job.prompt + output for job, output in sample]
    params = SamplingParams(max_tokens=0, prompt_logprobs=1)
    folders = {name: model.parent / "adapters" / name for name in passes[0] if name}
    with (
        mock.patch("loramux.engine.worker.shard.select_kernels", return_value=reference),
        LLM(
            model, adapters=folders, **fixtures.SETTINGS | {"pool_bytes": "8GiB"} | settings
        ) as llm,
    ):
        results = [llm.generate(texts, params, names, progress=False) for names in passes]
    starts = [len(job.prompt) for job, _ in sample]
    return [
        [result.prompt_logprobs[start:] for result, start in zip(own, starts, strict=True)]
        for own in results
    ]


def _shortfalls(scores: Scores) -> list[float]:
    """For each request, the most by which one of its tokens trails the likeliest."""
    return [max(max(top.values()) - chosen for chosen, top in tokens) for tokens in scores]


def _largest_difference(first: Scores, second: Scores) -> float:
    return max(
        abs(one.logprob - other.logprob)
        for requests in zip(first, second, strict=True)
        for one, other in zip(*requests, strict=True)
    )
