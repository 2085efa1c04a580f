"""What usage and the request log take from workload W over HTTP, on stand-in shards.

Two tenants take turns at one server, whose ingress is changed to record nothing of the second.
On a busy machine the passes differ by more than that, so the recorder's CPU time is taken too.
"""

import asyncio
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.operations.report import open_report
from benchmarks.operations.server import SETTINGS, serving
from benchmarks.stand_in_shards import replace_shards
from benchmarks.streaming import VOCAB_SIZE
from loramux.bench.load_generator import LoadRequest, run_load
from loramux.bench.workload import make_workload
from loramux.demo import DEMO_ADAPTERS
from loramux.gateway.record import RequestRecord
from loramux.gateway.recorder import Recorder

ON, OFF = "recorded", "unrecorded"
PASSES = (ON, OFF, OFF, ON) * 2
"""In this order, a drift in the machine's speed favours neither."""
CPU_FILE = "RECORDER_CPU_FILE"
"""The variable that tells the ingress where to note its recorder's CPU seconds."""


def prepare_worker() -> None:
    spent_s: list[float] = []

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: object) -> None:
            started_s = time.thread_time()
            method(*arguments)
            spent_s.append(time.thread_time() - started_s)

        return call

    finish, write = timed(Recorder._finish), timed(Recorder._write)

    def write_and_tell(recorder: Recorder) -> None:
        write(recorder)
        Path(os.environ[CPU_FILE]).write_text(str(sum(spent_s)))

    def finish_unless_off(recorder: Recorder, record: RequestRecord, outcome: str) -> None:
        if record.actor.tenant != OFF:
            finish(recorder, record, outcome)

    Recorder._finish, Recorder._write = finish_unless_off, write_and_tell
    replace_shards()


def main() -> None:
    report, names = open_report("records", __doc__), list(DEMO_ADAPTERS)
    requests = [
        LoadRequest(names[each.adapter or 0], each.prompt, each.output_len)
        for each in make_workload(f"uniform:{len(names)}", vocab_size=VOCAB_SIZE)
    ]
    tenants = SETTINGS["tenants"] | {name: {"keys": [name]} for name in (ON, OFF)}
    rates: dict[str, list[int]] = {ON: [], OFF: []}
    with tempfile.TemporaryDirectory() as folder:
        os.environ[CPU_FILE] = f"{folder}/cpu_s"
        hook = f"{__spec__.name}.prepare_worker"
        with serving(f"{folder}/state", hook, tenants=tenants) as server:
            url = str(server.http.base_url)
            asyncio.run(run_load(url, requests[:32], api_key=OFF))  # loads the adapters
            for tenant in PASSES:
                result = asyncio.run(run_load(url, requests, api_key=tenant))
                rates[tenant].append(round(result.output_tokens_per_s))
            (row,) = server.http.get("/v1/usage?group_by=tenant").json()["data"]
        cpu_s = float(Path(os.environ[CPU_FILE]).read_text())
    assert (row["tenant"], row["requests"]) == (ON, PASSES.count(ON) * len(requests)), row
    report["CPU s of the recorder, for each recorded pass"] = round(cpu_s / PASSES.count(ON), 3)
    report["output tokens of a pass"] = result.output_tokens
    report["tokens/s"] = rates
    medians = {tenant: statistics.median(each) for tenant, each in rates.items()}
    report["recorded over unrecorded, by their medians"] = round(medians[ON] / medians[OFF], 3)


if __name__ == "__main__":
    main()
