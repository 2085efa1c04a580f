"""Run the soak, print its verdict, and exit with 1 if it falls short of any bar."""

import argparse
import json
import os
import signal
import sys
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=1200, help="how long the traffic lasts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="cuda:0 makes the replicas share a GPU")
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--production", action="store_true", help="serve through HAProxy")
    parser.add_argument("--deterministic", action="store_true", help="serve with that setting")
    parser.add_argument("--s3", action="store_true", help="keep state_dir on S3, on loopback")
    parser.add_argument("--json", type=Path, help="where to write the report")
    parser.add_argument("--logs", type=Path, help="a folder in which to keep Ray's logs")
    options = vars(parser.parse_args())
    path, logs = options.pop("json"), options.pop("logs")

    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    from tests.soak.soak import Soak  # slow, and the checker's processes import this module
    from tests.soak.tally import BARS

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt_once)
    report = options | Soak(**options).run(logs)
    if path:
        path.write_text(json.dumps(report, indent=2) + "\n")
    print()
    for name, value in report.items():
        if name == "processes":
            print(*(f"{label}: {sizes}" for label, sizes in value.items()), sep="\n")
        elif name not in ("passed", "failures", "examples"):
            print(f"{name}: {value}")
    print()
    for bar, meaning in BARS.items():
        count = report["failures"][bar]
        print(f"{'not reached' if count is None else f'{count} failures':>14}  {meaning}")
    print("\nThe soak", "passed" if report["passed"] else "FAILED")
    sys.exit(not report["passed"])


def _interrupt_once(*_):
    """A second signal, as `timeout` sends, must not cut short the report or the server's end."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


if __name__ == "__main__":
    main()
