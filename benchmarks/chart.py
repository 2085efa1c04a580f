"""The README's chart, from a folder of results: `python -m benchmarks.chart FOLDER OUT.svg`."""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

ROWS = {
    "W, no adapters": "No adapters",
    "W, 1 adapter": "1 adapter",
    "W, 64 adapters": "64 adapters",
    "W, Zipf, second pass": "212 adapters (Zipf)",
    "W, Zipf, first pass": "The same, from files",
}
OURS, THEIRS = "#2563eb", "#9ca3af"


def read(folder: Path, pattern: str) -> dict[str, Any]:
    """The figures of every matching file; a later name overrides an earlier."""
    files = sorted(folder.glob(pattern))
    return {name: value for file in files for name, value in json.loads(file.read_text()).items()}


def draw(folder: Path, output: Path) -> None:
    ours, theirs = read(folder, "ours*.json"), read(folder, "vllm_*.json")
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    peer = f"vLLM {theirs['versions']['vllm']}, tuned" if theirs else None
    for offset, figures, label, colour in (
        (-0.2, ours, "loramux", OURS),
        (0.2, theirs, peer, THEIRS),
    ):
        rows = {index + offset: figures[row] for index, row in enumerate(ROWS) if row in figures}
        bars = axes.barh(list(rows), list(rows.values()), 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="{:,.0f}", padding=4, fontsize=9)
    axes.set_yticks(range(len(ROWS)), ROWS.values())
    axes.set_title(
        f"Output tokens/s, Llama-3.1-8B's shape, {ours['device']}", loc="left", fontsize=11
    )
    axes.set_xticks([])
    axes.margins(x=0.08)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.legend(loc="lower right", frameon=False, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "loramux"}):
        figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(sys.argv[2]))
