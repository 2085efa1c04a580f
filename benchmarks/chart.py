"""The README's chart, from a folder of results: `python -m benchmarks.chart FOLDER OUT.svg`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

OURS, THEIRS = "#2563eb", "#9ca3af"


class Row(NamedTuple):
    label: str
    figure: tuple[str, ...]
    """Its keys, which are the same in both engines' files."""
    ours: str
    theirs: str = ""
    """By default, the file that the same case writes with `--vllm`."""


_MANY, _ONE = "traffic_W_L_C_S", "traffic_W_P_R_T_adapters_1"
_OUTPUT, _PROMPT = "output tokens/s", "prompt tokens/s"
ROWS = (
    Row("Chat, no adapters", ("W, no adapters",), "ours", "vllm_peer_base"),
    Row("Chat, 1 adapter", ("W", _OUTPUT), _ONE),
    Row("Chat with a penalty, 1 adapter", ("P", _OUTPUT), _ONE),
    Row("RL rollouts, 1 adapter", ("R", _OUTPUT), _ONE),
    Row("Chat, 64 adapters", ("W", _OUTPUT), _MANY),
    Row("The same in FP8", ("W", _OUTPUT), f"{_MANY}_fp8"),
    Row("The same in int4", (f"W, {_OUTPUT}",), "quantized_int4"),
    Row("Long documents, 64 adapters", ("L", _PROMPT), _MANY),
    Row("Classification, 64 adapters", ("C", _PROMPT), _MANY),
    Row("Chat, 212 adapters (Zipf)", ("W, Zipf, second pass",), "ours", "vllm_peer_zipf"),
    Row("The same, from files", ("W, Zipf, first pass",), "ours", "vllm_peer_zipf"),
)


class Measured(NamedTuple):
    rate: float
    device: str
    versions: dict[str, str]


def read(path: Path, keys: tuple[str, ...]) -> Measured | None:
    found = report = json.loads(path.read_text()) if path.exists() else {}
    for key in keys:
        found = found.get(key, {})
    return Measured(found, report["device"], report["versions"]) if found else None


def compare(folder: Path) -> Iterator[tuple[str, Measured, Measured]]:
    """The rows for which both engines have been measured."""
    for row in ROWS:
        names = (row.ours, row.theirs or f"{row.ours}_vllm")
        ours, theirs = (read(folder / f"{name}.json", row.figure) for name in names)
        if ours and theirs:
            yield row.label, ours, theirs


def draw(folder: Path, output: Path) -> None:
    """Each row has a scale of its own, on which vLLM's bar is 1."""
    if not (rows := list(compare(folder))):
        print(f"{folder} has no figure for both engines, so {output} is left as it is")
        return
    labels, ours, theirs = zip(*rows, strict=True)
    figure = Figure(figsize=(8, 0.8 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    peer = f"vLLM {theirs[0].versions['vllm']}, tuned"
    for offset, side, name, colour in ((-0.2, ours, "loramux", OURS), (0.2, theirs, peer, THEIRS)):
        lengths = [each.rate / other.rate for each, other in zip(side, theirs, strict=True)]
        places = [index + offset for index in range(len(rows))]
        bars = axes.barh(places, lengths, 0.38, color=colour, label=name)
        ratios = [f", {length:.2f} times" * (side is ours) for length in lengths]
        texts = [f"{each.rate:,.0f} tokens/s{r}" for each, r in zip(side, ratios, strict=True)]
        axes.bar_label(bars, texts, padding=4, fontsize=9)
    axes.set_yticks(range(len(rows)), labels)
    title = f"Speed relative to vLLM, at Llama-3.1-8B's shape, on an {ours[0].device}"
    figure.suptitle(title, fontsize=11)
    axes.set_xticks([])
    axes.margins(x=0.35)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.legend(loc="upper right", frameon=False, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "loramux"}):
        figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(sys.argv[2]))
