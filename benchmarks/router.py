"""The router's own cost: start-up with many names, and requests a second on one core.

    python -m benchmarks.router

The real router runs as a Serve deployment. This process stands in for an ingress and for eight
engines, whose requests end as soon as they are granted.
"""

import argparse
import asyncio
import random
import tempfile
import time
from typing import Any

import psutil

from benchmarks.stand_in_shards import StandInShards
from loramux.adapters.registry.name_index import NameIndex
from loramux.adapters.sources.parse import parse_source
from loramux.config import DEFAULT_TENANT, Settings
from loramux.demo import DEMO_ADAPTERS
from loramux.engine.engine import Engine
from loramux.gateway.state import open_store
from loramux.models.description import ModelDescription
from loramux.router.router import Router
from loramux.transport.messages import Report, Ticket, Usage
from loramux.transport.router_client import RouterClient
from loramux_serve import local_ray

NUM_REPLICAS, CONCURRENCY, NUM_REQUESTS = 8, 256, 25_600


def register(settings: Settings, description: ModelDescription, count: int) -> None:
    store = open_store(settings, description, durable=False)
    versions = [store.put(parse_source(folder)).version for folder in DEMO_ADAPTERS.values()]
    names = NameIndex(store)
    for index in range(count):
        names.point(DEFAULT_TENANT, f"adapter-{index}", versions[index % len(versions)])


async def time_start_up(settings: Settings, description: ModelDescription) -> float:
    started_at = time.perf_counter()
    router = Router(settings, NameIndex(open_store(settings, description)))
    await router.start()
    start_up_s = time.perf_counter() - started_at
    await router.stop()
    return start_up_s


async def drive(router: Any, settings: Settings, num_names: int) -> float:
    """Return the seconds that all requests took."""
    client, rng = RouterClient(router), random.Random(0)
    report = Report(StandInShards.limits, Engine(StandInShards(settings)).status(), 0)

    async def report_forever(replica: str) -> None:
        while True:
            await router.report(replica, report, False)
            await asyncio.sleep(0.25)

    async def make_requests() -> None:
        for _ in range(NUM_REQUESTS // CONCURRENCY):
            async with client.lease(DEFAULT_TENANT, f"adapter-{rng.randrange(num_names)}") as lease:
                ticket = Ticket(client.new_id(), DEFAULT_TENANT, lease.adapter.version, 512)
                async with client.grant(ticket, Usage(256, 256, 0.1, 0.01)):
                    pass

    forever = [client.run(), *(report_forever(str(index)) for index in range(NUM_REPLICAS))]
    background = [asyncio.create_task(each) for each in forever]
    started_at = time.perf_counter()
    await asyncio.gather(*(make_requests() for _ in range(CONCURRENCY)))
    for task in background:
        task.cancel()
    return time.perf_counter() - started_at


def measure(description: ModelDescription, num_names: int, state_dir: str) -> None:
    from ray import serve

    from loramux_serve.remote import connect_to_router
    from loramux_serve.router import RouterReplica

    settings = Settings.parse({"state_dir": state_dir})
    register(settings, description, num_names)
    start_up_s = asyncio.run(time_start_up(settings, description))
    deployment = serve.deployment(
        RouterReplica, max_ongoing_requests=1000, logging_config={"enable_access_log": False}
    )
    handle = serve.run(deployment.bind(settings), name="router", route_prefix=None)
    children = psutil.Process().children(recursive=True)
    (process,) = [each for each in children if "RouterReplica" in "".join(each.cmdline()[:1])]
    for thread in process.threads():
        psutil.Process(thread.id).cpu_affinity(process.cpu_affinity()[:1])

    cpu_before_s = sum(process.cpu_times()[:2])
    seconds = asyncio.run(drive(connect_to_router(handle, settings), settings, num_names))
    cpu_us = 1e6 * (sum(process.cpu_times()[:2]) - cpu_before_s) / NUM_REQUESTS
    print(
        f"| {num_names:,} | {start_up_s:.1f} s | {NUM_REQUESTS / seconds:,.0f} | {cpu_us:.0f} us |"
    )
    serve.delete("router")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--names", type=int, nargs="+", default=[10, 100_000])
    arguments = parser.parse_args()
    description = ModelDescription.load(Settings.parse({}).model)
    local_ray.prepare_environment()
    with local_ray.private_ray():
        from ray import serve

        serve.start(proxy_location="Disabled")
        print("| Names | Reading them at start-up | Requests/s | Router CPU for each |")
        print("|---:|---:|---:|---:|")
        for num_names in arguments.names:
            with tempfile.TemporaryDirectory() as state_dir:
                measure(description, num_names, state_dir)


if __name__ == "__main__":
    main()
