"""What usage and the request log take from workload W over HTTP, on stand-in shards.

Two tenants take turns at one server, whose ingress is changed to record nothing of the second.
"""

import asyncio
import statistics
import tempfile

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
PASSES = (ON, OFF, OFF, ON) * 4
"""In this order, a drift in the machine's speed favours neither."""


def prepare_worker() -> None:
    finish = Recorder._finish

    def finish_unless_off(recorder: Recorder, record: RequestRecord, outcome: str) -> None:
        if record.actor.tenant != OFF:
            finish(recorder, record, outcome)

    Recorder._finish = finish_unless_off
    replace_shards()


def main() -> None:
    report, names = open_report("records", __doc__), list(DEMO_ADAPTERS)
    requests = [
        LoadRequest(names[each.adapter or 0], each.prompt, each.output_len)
        for each in make_workload(f"uniform:{len(names)}", vocab_size=VOCAB_SIZE)
    ]
    tenants = SETTINGS["tenants"] | {name: {"keys": [name]} for name in (ON, OFF)}
    rates: dict[str, list[int]] = {ON: [], OFF: []}
    with (
        tempfile.TemporaryDirectory() as state_dir,
        serving(state_dir, f"{__spec__.name}.prepare_worker", tenants=tenants) as server,
    ):

        def run_pass(tenant: str) -> int:
            result = asyncio.run(run_load(str(server.http.base_url), requests, api_key=tenant))
            return round(result.output_tokens_per_s)

        run_pass(OFF)  # loads the adapters
        for tenant in PASSES:
            rates[tenant].append(run_pass(tenant))
        (row,) = server.http.get("/v1/usage?group_by=tenant").json()["data"]
    assert (row["tenant"], row["requests"]) == (ON, PASSES.count(ON) * len(requests)), row
    report["tokens/s"] = rates
    medians = {tenant: statistics.median(each) for tenant, each in rates.items()}
    report["recorded over unrecorded, by their medians"] = round(medians[ON] / medians[OFF], 3)


if __name__ == "__main__":
    main()
