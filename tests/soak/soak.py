"""One soak from start to end: kills in its first half, and none in its second."""

import asyncio
import importlib.metadata
import os
import random
import shutil
import time
import traceback
from pathlib import Path

import aiohttp

from tests.operations.collector import collecting
from tests.operations.shop import read_log
from tests.serve.cluster import Cluster
from tests.soak import leftovers
from tests.soak.base import build_quantized_base
from tests.soak.bucket import Bucket
from tests.soak.catalogue import ADMIN, ADMIN_KEY, Catalogue
from tests.soak.changes import Changes
from tests.soak.checker import Checker
from tests.soak.client import Client
from tests.soak.disk import choose_disk
from tests.soak.faults import NUM_INGRESSES, NUM_REPLICAS, VICTIMS, Faults
from tests.soak.ledger import Ledger
from tests.soak.tally import Tally
from tests.soak.traffic import Traffic
from tests.soak.watch import Watch

NUM_CLIENTS, NUM_TRAINERS = 32, 2
WARM_UP_S = 2.0
SHORTEST_WITH_COLLECTION_S = 600
"""The store collects a minute late, which a shorter soak does not wait for."""
HAS_OTLP = any(importlib.metadata.distributions(name="opentelemetry-exporter-otlp-proto-http"))

# The pool is 200 pages. An adapter takes up to 60 of them, and a sequence up to 27.
POOL_BYTES, HOST_CACHE_BYTES = 200 * 12 * 1024, 4 * 2**20
SETTINGS = {
    "served_name": "base",
    "dtype": "float32",
    "replicas": NUM_REPLICAS,
    "ingress_replicas": NUM_INGRESSES,
    "max_sequences": 16,
    "max_batch_tokens": 128,
    "speculation": "always",
    "keep_versions": 3,
    "tenants": {ADMIN: {"keys": [ADMIN_KEY], "admin": True}},
}
MUST_HAPPEN = (
    *("checked /v1/completions", "swaps", "removals", "disconnects", "failovers", "503_full_disk"),
    *("adapter_evictions", "draft_tokens", "sleeps", *(f"killed_{kind}" for kind in VICTIMS)),
)
MUST_HAPPEN_IN_MINUTES = (
    *("cached_prompt_tokens", "preemptions", "accepted_draft_tokens", "aborts", "pauses"),
    *("rollbacks", "splits", "revoked_keys_refused", "exports", *(["spans"] if HAS_OTLP else [])),
    *("answers_by_version", "answers_by_splits", "answers_by_private_adapters"),
    *("checked /v1/responses", "checked /v1/messages", "checked /v1/embeddings"),
    *("checked /classify", "checked /v1/chat/completions", "checked /inference/v1/generate"),
)


class Soak:
    """The seed fixes what is drawn, and timing decides who draws what."""

    def __init__(self, seconds, seed, device, tensor_parallel, production, deterministic, s3):
        self._seconds, self._seed, self._device = seconds, seed, device
        self._tensor_parallel, self._production = tensor_parallel, production
        self._deterministic, self._on_s3 = deterministic, s3
        self._tally, self._ledger = Tally(), Ledger()

    def run(self, logs=None):
        """Return the report. If the soak is interrupted or breaks, that has what is known."""
        with collecting(self._count_spans) as self._collector_url, Cluster() as self._cluster:
            try:
                self._start_server()
                asyncio.run(self._mistreat())
                leftovers.check_pages(self._cluster, self._tally)
                if self._seconds >= SHORTEST_WITH_COLLECTION_S:
                    leftovers.check_store(self._find_state, self._tally)
            except KeyboardInterrupt:
                self._tally.fail("coverage", "The soak was interrupted")
            except Exception:
                self._tally.fail("coverage", traceback.format_exc())
            self._tally.counts["failovers"] = self._cluster.serve_log("Ingress").count("lost repl")
            if logs and self._cluster.logs.exists():
                shutil.copytree(self._cluster.logs, logs, dirs_exist_ok=True)
        self._check_coverage()
        return self._tally.report()

    def _start_server(self):
        cluster, num_shards = self._cluster, self._tensor_parallel
        self._base = build_quantized_base(cluster.home)
        self._catalogue = Catalogue(cluster.home / "adapters", self._ledger)
        cluster.http.headers["authorization"] = f"Bearer {ADMIN_KEY}"
        # Old versions pile up for as long as the router keeps being killed.
        folder, size_mib = cluster.home / "state", 96 + int(self._seconds / 2)
        self._disk = Bucket(folder, cluster.env) if self._on_s3 else choose_disk(folder, size_mib)
        if self._device != "cpu":
            _show_gpus(cluster.env)
        if self._production:
            cluster.use_production_set_up()
        self._tally.say(f"Starting the server, with state_dir under a {type(self._disk).__name__}")
        started_at = time.monotonic()
        cluster.serve(
            ["setsid", *self._disk.launcher],  # Ctrl-C is for the soak, which then ends the server
            model=str(self._base.served),
            medusa=str(self._base.heads),
            adapter_dirs=[str(cluster.home / "adapters")],
            state_dir=str(self._disk.folder),
            device=self._device,
            tensor_parallel=num_shards,
            deterministic=self._deterministic,
            pool_bytes=POOL_BYTES // num_shards,
            host_cache_bytes=HOST_CACHE_BYTES // num_shards,
            otlp_endpoint=self._collector_url if HAS_OTLP else None,
            **SETTINGS,
        )
        cluster.wait_for_replicas(NUM_REPLICAS)
        # A request may have to wait for a restart, which on a busy machine is slow.
        limit_s = max(60, round(3 * (time.monotonic() - started_at)))
        is_row_by_row = self._deterministic and self._device == "cpu"  # a third of the speed
        self._tally.figures["hung_after_s"] = limit_s * (3 if is_row_by_row else 1)
        self._catalogue.register(cluster.http)

    async def _mistreat(self):
        cluster, tally, rng = self._cluster, self._tally, random.Random(self._seed)
        faults = Faults(cluster, self._disk, tally.figures["hung_after_s"], rng, tally)
        checker, watch = Checker(self._base.twin, tally), Watch(cluster)
        http = aiohttp.ClientSession(cluster.url, timeout=aiohttp.ClientTimeout())
        parts = Client(http, faults, tally), self._catalogue, self._ledger, faults
        traffic = Traffic(*parts, checker, self._seed, tally)
        changes, stopped = Changes(*parts, self._seed, tally), asyncio.Event()

        async def sample():
            await asyncio.gather(asyncio.to_thread(watch.sample), asyncio.sleep(1))

        async def repeat(action):
            while not stopped.is_set():
                await action()

        actions = [sample, changes.move_split, changes.rotate_key, changes.export]
        actions += [traffic.ask] * NUM_CLIENTS + [changes.change_name] * NUM_TRAINERS
        started_at, calm_from = time.monotonic(), None
        try:
            async with http, asyncio.TaskGroup() as tasks:
                for action in actions:
                    tasks.create_task(repeat(action))
                tally.say("The traffic has begun")
                await asyncio.sleep(WARM_UP_S)
                await faults.kill_for(self._seconds / 2 - WARM_UP_S)
                tally.say("No more kills")
                calm_from = time.monotonic()
                await faults.spare_for(self._seconds / 2)
                stopped.set()
            tally.say("The traffic has ended")
            traffic.billing.judge(self._read_usage, faults.usage_losses, tally)
            traffic.request_log.judge(self._read_request_log, faults.usage_losses, tally)
            await checker.finish()
        finally:
            checker.close()
            tally.counts.update(watch.engine_totals())
            tally.figures["traffic_s"] = round(watch.sampled_at - started_at)
            if calm_from:
                quarter_s = (watch.sampled_at - calm_from) / 4
                second_quarter = calm_from + quarter_s, calm_from + 2 * quarter_s
                watch.judge(second_quarter, (watch.sampled_at - quarter_s, watch.sampled_at), tally)

    def _read_usage(self):
        return self._cluster.http.get("/v1/usage?group_by=tenant,adapter").json()["data"]

    def _read_request_log(self):
        return read_log(self._find_state(), "requests")

    def _find_state(self):
        return self._disk.seen_by(self._cluster.server)

    def _count_spans(self, spans):
        self._tally.counts["spans"] += len(spans)

    def _check_coverage(self):
        expected = [*MUST_HAPPEN, *(MUST_HAPPEN_IN_MINUTES if self._seconds >= 120 else ())]
        if self._device != "cpu" and self._tensor_parallel == 1:
            expected.append("graph_steps")
        for name in expected:
            if not self._tally.counts[name]:
                self._tally.fail("coverage", f"There were no {name}")


def _show_gpus(environment):
    del environment["CUDA_VISIBLE_DEVICES"]
    environment |= {name: os.environ[name] for name in {"CUDA_VISIBLE_DEVICES"} & set(os.environ)}
    environment.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))
