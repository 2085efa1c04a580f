"""Where these benchmarks write their figures."""

import argparse
import os
from pathlib import Path

from benchmarks.measure import Report


def open_report(name: str, description: str | None) -> Report:
    parser = argparse.ArgumentParser(description=description)
    default = Path(f"benchmarks/results/operations_{name}.json")
    parser.add_argument("output", type=Path, nargs="?", default=default)
    report = Report(parser.parse_args().output, "ray")
    report["cores"] = os.cpu_count()
    return report
