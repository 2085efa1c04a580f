"""One soak from start to end: kills in its first half, and only a full disk in its second."""

import asyncio
import contextlib
import os
import random
import shutil
import time
from pathlib import Path

import aiohttp

from tests.api.server import wait_for
from tests.serve.cluster import Cluster
from tests.soak.checker import Checker
from tests.soak.disk import choose_disk
from tests.soak.faults import NUM_INGRESSES, NUM_REPLICAS, VICTIMS, Faults
from tests.soak.ledger import Ledger
from tests.soak.tally import Tally
from tests.soak.traffic import Traffic, write_catalogue
from tests.soak.watch import Watch
from tests.zoo import build_base

NUM_CLIENTS, NUM_TRAINERS = 32, 2
WARM_UP_S = 2.0
SHORTEST_WITH_COLLECTION_S = 600
"""The store collects a minute late, which a shorter soak does not wait for."""

# The pool is 200 pages. An adapter takes up to 60 of them, and a sequence up to 32.
SETTINGS = {
    "served_name": "base",
    "dtype": "float32",
    "replicas": NUM_REPLICAS,
    "ingress_replicas": NUM_INGRESSES,
    "max_sequences": 16,
    "max_batch_tokens": 128,
}
POOL_BYTES, HOST_CACHE_BYTES = 200 * 12 * 1024, 4 * 2**20
MUST_HAPPEN = (
    *("checked_answers", "swaps", "removals", "disconnects", "failovers", "503_full_disk"),
    *("adapter_evictions", *(f"killed_{kind}" for kind in VICTIMS)),
)
MUST_HAPPEN_IN_MINUTES = ("cached_prompt_tokens", "preemptions", "rollbacks")


def run_soak(seconds, seed=0, device="cpu", tensor_parallel=1, production=False, logs=None):
    """Return the report. The seed fixes what is drawn; timing decides who draws what."""
    tally, ledger = Tally(), Ledger()
    with Cluster() as cluster, contextlib.ExitStack() as at_the_end:
        if logs:
            at_the_end.callback(shutil.copytree, cluster.logs, logs, dirs_exist_ok=True)
        base = build_base("llama", cluster.home / "base")
        originals = write_catalogue(cluster.home / "adapters", ledger)
        # Old versions pile up for as long as the router keeps being killed.
        disk = choose_disk(cluster.home / "state", size_mib=96 + int(seconds / 3))
        if device != "cpu":
            _show_gpus(cluster.env)
        if production:
            cluster.use_production_set_up()
        tally.say(f"Starting the server on {device}, with state_dir under a {type(disk).__name__}")
        started_at = time.monotonic()
        cluster.serve(
            disk.launcher,
            model=str(base),
            adapter_dirs=[str(cluster.home / "adapters")],
            state_dir=str(disk.folder),
            device=device,
            tensor_parallel=tensor_parallel,
            pool_bytes=POOL_BYTES // tensor_parallel,
            host_cache_bytes=HOST_CACHE_BYTES // tensor_parallel,
            **SETTINGS,
        )
        cluster.wait_for_replicas(NUM_REPLICAS)
        # A request may have to wait for a restart, which on a busy machine is slow.
        hung_after_s = max(60, 3 * (time.monotonic() - started_at))
        tally.figures["hung_after_s"] = round(hung_after_s)
        faults = Faults(cluster, disk, hung_after_s, random.Random(seed), tally)
        checker, watch = Checker(base, tally), Watch(cluster)

        def make_traffic(http):
            rng = random.Random(seed + 1)
            return Traffic(http, originals, ledger, faults, disk, checker, rng, tally)

        asyncio.run(_mistreat(cluster, make_traffic, faults, checker, watch, seconds, tally))
        tally.counts.update(watch.engine_totals())
        tally.counts["failovers"] = cluster.serve_log("Ingress").count("lost replica")
        _check_pages(cluster, tally)
        if seconds >= SHORTEST_WITH_COLLECTION_S:
            _check_store(disk.seen_by(cluster.server), tally)
    expected = [*MUST_HAPPEN, *(MUST_HAPPEN_IN_MINUTES if seconds >= 120 else ())]
    if device != "cpu" and tensor_parallel == 1:
        expected.append("graph_steps")
    for name in expected:
        if not tally.counts[name]:
            tally.fail("coverage", f"There were no {name}")
    return tally.report()


def _show_gpus(environment):
    del environment["CUDA_VISIBLE_DEVICES"]
    environment |= {name: os.environ[name] for name in {"CUDA_VISIBLE_DEVICES"} & set(os.environ)}
    environment.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))


async def _mistreat(cluster, make_traffic, faults, checker, watch, seconds, tally):
    async def watch_until_stopped():
        while not traffic.stopped:
            await asyncio.gather(asyncio.to_thread(watch.sample), asyncio.sleep(1))

    async with (
        aiohttp.ClientSession(cluster.url, timeout=aiohttp.ClientTimeout()) as http,
        asyncio.TaskGroup() as tasks,
    ):
        traffic, started_at = make_traffic(http), time.monotonic()
        tasks.create_task(watch_until_stopped())
        for _ in range(NUM_CLIENTS):
            tasks.create_task(traffic.generate_until_stopped())
        for _ in range(NUM_TRAINERS):
            tasks.create_task(traffic.change_until_stopped())
        tally.say("The traffic has begun")
        await asyncio.sleep(WARM_UP_S)
        await asyncio.to_thread(faults.kill_for, seconds / 2 - WARM_UP_S)
        tally.say("No more kills")
        calm_from = time.monotonic()
        await asyncio.to_thread(faults.spare_for, seconds / 2)
        calm_until, traffic.stopped = time.monotonic(), True
    tally.say("The traffic has ended")
    await checker.finish()
    quarter_s = (calm_until - calm_from) / 4
    second_quarter = calm_from + quarter_s, calm_from + 2 * quarter_s
    last_quarter = calm_until - quarter_s, calm_until
    tally.figures |= {
        "traffic_s": round(calm_until - started_at),
        "longest_request_s": round(traffic.longest_wait_s, 1),
        "largest_logprob_error": float(f"{checker.largest_error:.2g}"),
        "processes": watch.judge(second_quarter, last_quarter, tally),
    }


def _check_pages(cluster, tally):
    """With every name removed, a page must be free or hold a prefix that anybody may evict."""
    for adapter in cluster.http.get("/v1/adapters?limit=1000").json()["data"]:
        if adapter["version"]:
            cluster.http.delete(f"/v1/adapters/{adapter['name']}").raise_for_status()

    def count_held():
        status = cluster.http.get("/v1/status").json()
        held = {name: status[name] for name in ("num_adapters", "num_requests", "num_queued")}
        replicas = [each for each in status["replicas"] if each["state"] == "serving"]
        return held | {
            "missing_replicas": NUM_REPLICAS - len(replicas),
            "sequences": sum(each["num_running"] + each["num_waiting"] for each in replicas),
            "kv_pages": sum(each["pages"]["kv"] for each in replicas),
            "adapter_pages": sum(each["pages"]["adapters"] for each in replicas),
            "host_cache_bytes": sum(each["host_cache_bytes"] for each in replicas),
        }

    _await_zeros(count_held, 30, tally)


def _check_store(state_dir, tally):
    def count_files():
        folders = ("names", "versions")
        return {f"stored_{name}": len(list((state_dir / name).iterdir())) for name in folders}

    _await_zeros(count_files, 100, tally)


def _await_zeros(count, timeout_s, tally):
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not any(count().values()), timeout_s)
    left = count()
    tally.figures.setdefault("left_at_the_end", {}).update(left)
    if any(left.values()):
        tally.fail("pages", f"Still held {timeout_s} s after the last name was removed: {left}")
