"""`loramux batch` in process, on stand-in shards: 10,000 lines, then 100,000 killed twice."""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.operations.report import open_report
from loramux.config import DEFAULT_MODEL
from loramux.demo import DEMO_ADAPTERS

PROGRAM = """
from benchmarks.stand_in_shards import replace_shards
from loramux_serve.cli import main
replace_shards()
main()
"""
ANSWER_BYTES = 600
"""Roughly, to place the kills."""


def write_requests(path: Path, count: int) -> None:
    names = list(DEMO_ADAPTERS)
    with path.open("w") as file:
        for number in range(count):
            body = {"model": names[number % 3], "prompt": [5, 6, number % 999], "max_tokens": 2}
            line = {"custom_id": str(number), "url": "/v1/completions", "body": body}
            print(json.dumps(line), file=file)


def run(requests: Path, answers: Path, kill_at_bytes: float = float("inf")) -> int:
    """Returns the most memory that it had."""
    adapters = [f"--adapter={name}={folder}" for name, folder in DEMO_ADAPTERS.items()]
    command = ["batch", str(requests), str(answers), "--model", DEFAULT_MODEL, *adapters]
    most_bytes = 0
    with psutil.Popen([sys.executable, "-c", PROGRAM, *command], stderr=subprocess.PIPE) as process:
        while process.poll() is None:
            most_bytes = max(most_bytes, process.memory_info().rss)
            if answers.exists() and answers.stat().st_size > kill_at_bytes:
                process.kill()
                return most_bytes
            time.sleep(0.1)
        assert process.returncode == 0 and kill_at_bytes == float("inf"), process.stderr.read()
    return most_bytes


def main() -> None:
    report = open_report("batch", __doc__)
    for count, kills in ((10_000, ()), (100_000, (0.1, 0.3))):
        with tempfile.TemporaryDirectory() as folder:
            requests, answers = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            write_requests(requests, count)
            peaks = [run(requests, answers, share * count * ANSWER_BYTES) for share in kills]
            peaks.append(run(requests, answers))
            with answers.open() as file:
                seen = Counter(e["custom_id"] for e in map(json.loads, file) if not e["error"])
        report[f"{count:,} lines"] = {
            "kills": len(kills),
            "each answered once": seen == Counter(map(str, range(count))),
            "most MiB in each run": [round(peak / 2**20) for peak in peaks],
        }


if __name__ == "__main__":
    main()
