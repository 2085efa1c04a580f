"""Checks the routing simulation's count of adapter loads against two real engines.

    python -m benchmarks.routing_on_engines

The engines run a tiny Llama on the CPU, with pools that hold about ten adapters out of a hundred.
Requests go one at a time, so that the simulation can replay exactly the same order.
"""

import random
import tempfile
from pathlib import Path

from benchmarks.routing_simulation import MAX_SEQUENCES, Arrival, RoundRobin, Simulation
from loramux import SamplingParams
from loramux.adapters.ref import AdapterRef
from loramux.bench.workload import draw_adapters
from loramux.config import DEFAULT_TENANT, EngineSettings
from loramux.engine.engine import Engine
from loramux.engine.messages import Request
from loramux.router.policy import AffinityPolicy
from loramux.transport.messages import Ticket
from tests.zoo import build_base, save_random_adapter

CAPACITY, NUM_REQUESTS = 10, 1000


def answer(engine: Engine, folder: Path, version: str) -> None:
    adapter, params = AdapterRef(version, str(folder / version)), SamplingParams(max_tokens=1)
    engine.add(Request(id="only", prompt_token_ids=[5], params=params, adapter=adapter))
    while engine.has_work:
        for output in engine.step():
            assert output.error is None, output.error


def fit_pool(folder: Path) -> EngineSettings:
    """Room for `CAPACITY` adapters and one request."""
    values = {"model": folder / "base", "device": "cpu", "prefix_cache": False, "max_model_len": 16}
    engine = Engine.start(EngineSettings.parse(values))
    answer(engine, folder, "0")
    pool_bytes = (CAPACITY * engine.status().adapter_pages + 1) * engine.limits.page_bytes
    engine.close()
    return EngineSettings.parse({**values, "pool_bytes": pool_bytes})


def count_real_loads(
    policy: AffinityPolicy, tickets: list[Ticket], folder: Path, settings: EngineSettings
) -> int:
    engines = {name: Engine.start(settings) for name in "01"}
    for name in engines:
        policy.replica(name).accepting = True
    for ticket in tickets:
        policy.queue.add(ticket)
        (grant,) = policy.dispatch()
        engine = engines[grant.replica]
        answer(engine, folder, str(ticket.version))
        policy.release(ticket.id)
        policy.replica(grant.replica).pool_versions = set(engine.status().pool_versions)
    for engine in engines.values():
        engine.close()
    return sum(engine.status().counters.adapter_uploads for engine in engines.values())


def main() -> None:
    adapters = draw_adapters(f"zipf:{10 * CAPACITY}", NUM_REQUESTS, random.Random(0))
    tickets = [Ticket(str(i), DEFAULT_TENANT, str(adapter)) for i, adapter in enumerate(adapters)]
    arrivals = [Arrival(ticket, float(second), 1, 1) for second, ticket in enumerate(tickets)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        build_base("llama", folder / "base")
        for adapter in {0, *adapters}:
            save_random_adapter(folder / "base", folder / str(adapter), seed=adapter or 0)
        settings = fit_pool(folder)
        print("| Policy | Loads on two real engines | Simulated |\n|---|---:|---:|")
        for name, kind in {"round robin": RoundRobin, "affinity": AffinityPolicy}.items():
            real = count_real_loads(kind(MAX_SEQUENCES, {}), tickets, folder, settings)
            simulated = Simulation(kind(MAX_SEQUENCES, {}), 2, CAPACITY, warm_up_s=0).run(arrivals)
            print(f"| {name} | {real} | {simulated.adapter_loads} |")


if __name__ == "__main__":
    main()
