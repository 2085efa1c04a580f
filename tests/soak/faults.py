"""Kills the server's processes, fills its disk, pauses it, puts it to sleep, and notes when."""

import asyncio
import contextlib
import itertools
import math
import re
import time
from collections import Counter, defaultdict

from tests.soak.billing import MOST_LOST_S

NUM_REPLICAS = NUM_INGRESSES = 2
FULL_FOR_S = 3.0
ROUTING_LAG_S = 2.0
"""For this long, Serve's proxy may still send requests to an ingress that has died."""

# What the process's title contains, and the deployment that gets a new replica when it dies.
VICTIMS = {
    "shard": ("ShardActor", "Engine"),
    "replica": ("loramux:Engine", "Engine"),
    "router": ("loramux:Router", "Router"),
    "ingress": ("loramux:Ingress", "Ingress"),
}
# What its clients may feel, the route that begins it, the one that tells of it, and its end.
STANDBYS = [
    ("sleep", "/sleep?level=1", "/is_sleeping", "/wake_up"),
    ("abort", "/pause?mode=abort", "/is_paused", "/resume"),
    ("pause", "/pause?mode=keep", "/is_paused", "/resume"),
    ("sleep", "/sleep?level=0", "/is_sleeping", "/wake_up"),
    ("pause", "/pause?mode=wait", "/is_paused", "/resume"),
]


class Faults:
    def __init__(self, cluster, disk, hung_after_s, rng, tally):
        self.hung_after_s = hung_after_s
        self.disk_error = disk.error
        self.behind_haproxy = "RAY_SERVE_ENABLE_HA_PROXY" in cluster.env
        self._cluster, self._disk, self._rng, self._tally = cluster, disk, rng, tally
        self._felt_until = defaultdict(lambda: -math.inf)
        self._disturbed_at = self._filled_at = -math.inf
        self._standbys = itertools.cycle(STANDBYS)
        self.usage_losses = []

    def felt_since(self, kind, moment):
        """Whether a fault of this kind, or the recovery from it, has lasted past `moment`."""
        return self._felt_until[kind] >= moment

    def disturbed_since(self, moment):
        return self._disturbed_at >= moment

    async def kill_for(self, seconds):
        """First one process of every kind, however long that takes, and then any one or two."""
        ends_at = time.monotonic() + seconds
        await self._fill_disk()
        is_whole = await self._kill(list(VICTIMS))
        while is_whole and time.monotonic() < ends_at:
            await asyncio.sleep(self._rng.uniform(2, 8))
            if self._rng.random() < 0.3:
                await self._fill_disk()
            async with (
                self._standing_by() if self._rng.random() < 0.4 else contextlib.nullcontext()
            ):
                is_whole = await self._kill(
                    self._rng.sample(list(VICTIMS), self._rng.randint(1, 2))
                )

    async def spare_for(self, seconds):
        """Every process lives on, so that a leak can show."""
        ends_at = time.monotonic() + seconds
        await asyncio.sleep(ROUTING_LAG_S)
        for number in itertools.count():
            async with self._standing_by():
                await asyncio.sleep(1)
            if ends_at - time.monotonic() < 25:
                break
            await asyncio.sleep(15)
            if number % 2:
                await self._fill_disk()
        await asyncio.sleep(max(2, ends_at - time.monotonic()))

    @contextlib.asynccontextmanager
    async def _standing_by(self):
        """The state must outlast whatever is killed in the block."""

        async def call(method, route):
            request = self._cluster.http.request
            reply = await asyncio.to_thread(request, method, route, timeout=self.hung_after_s)
            assert reply.is_success, f"{route}: {reply.text}"
            return reply.json()

        kind, begin, tell, end = next(self._standbys)
        self._tally.say(f"POST {begin}")
        self._tally.counts[f"{kind}s"] += 1
        self._felt_until[kind], self._disturbed_at = math.inf, time.monotonic()
        await call("POST", begin)
        yield
        if not all((await call("GET", tell)).values()):
            self._tally.fail("errors", f"{begin} ended by itself")
        await call("POST", end)
        self._felt_until[kind] = time.monotonic()

    async def _fill_disk(self):
        """For a few seconds, and on a slow machine until some write has met it."""
        counts, started_at = self._tally.counts, time.monotonic()
        self._tally.say("The disk is full")
        counts["full_disks"] += 1
        self._filled_at = started_at
        self._felt_until["disk"], num_refused = math.inf, counts["503_full_disk"]
        try:
            while time.monotonic() - started_at < (
                FULL_FOR_S if counts["503_full_disk"] > num_refused else self.hung_after_s
            ):
                await asyncio.to_thread(self._disk.fill, self._cluster)
                await asyncio.sleep(0.1)
        finally:
            self._disk.free(self._cluster)
        self._felt_until["disk"] = time.monotonic() + 1  # a failed look-up answers all who share it

    async def _kill(self, kinds):
        """Return whether the server has replaced them."""
        started_at = time.monotonic()
        wanted_starts = self._count_starts() + Counter({VICTIMS[kind][1] for kind in kinds})
        for kind in kinds:
            processes = await asyncio.to_thread(self._cluster.processes, VICTIMS[kind][0])
            # The older ingress lives through it all, so that whatever a fault leaks there adds up.
            victim = processes[-1] if kind == "ingress" else self._rng.choice(processes)
            self._tally.say(f"Killing the {kind} with process id {victim.pid}")
            self._tally.counts[f"killed_{kind}"] += 1
            self._disturbed_at = now = time.monotonic()
            self._felt_until[kind] = now + ROUTING_LAG_S if kind == "ingress" else math.inf
            if kind == "ingress":
                stored_at = self._filled_at if self.felt_since("disk", now - MOST_LOST_S) else now
                self.usage_losses.append((stored_at - MOST_LOST_S, now + ROUTING_LAG_S))
            victim.kill()
            await asyncio.sleep(self._rng.uniform(0.5, 2))

        while not await asyncio.to_thread(self._is_whole, wanted_starts):
            if time.monotonic() - started_at > self.hung_after_s:
                self._tally.fail("hangs", f"Not whole {self.hung_after_s:.0f} s after {kinds} died")
                return False
            await asyncio.sleep(0.5)
        for kind in kinds:
            self._felt_until[kind] = min(self._felt_until[kind], time.monotonic())
        self._tally.say(f"Whole again after {time.monotonic() - started_at:.0f} s")
        return True

    def _is_whole(self, wanted_starts):
        is_replaced = self._count_starts() >= wanted_starts
        return is_replaced and len(self._cluster.serving()) == NUM_REPLICAS

    def _count_starts(self):
        log = self._cluster.serve_log("controller")
        return Counter(re.findall(r"deployment='(\w+)'[^\n]* started successfully", log))
