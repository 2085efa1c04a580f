"""Samples the memory and descriptors of the server's processes, and its engines' counters."""

import contextlib
import re
import statistics
import time
from collections import Counter, defaultdict
from typing import NamedTuple

import psutil

MOST_GROWTH_MIB = 8
MOST_GROWTH_DESCRIPTORS = 8

_ROLES = re.compile(
    r"loramux:\w+|ShardActor|ProxyActor|HAProxyManager|ServeController|fork_server"
    r"|loramux_serve\.cli|/raylet |/gcs_server |/haproxy |\w+\.py"
)


class Sample(NamedTuple):
    taken_at: float
    private_mib: float
    descriptors: int


class Watch:
    def __init__(self, cluster):
        self._cluster = cluster
        self._samples = defaultdict(list)  # by role and process id
        self._counters = {}  # by replica, the dead included
        self.sampled_at = time.monotonic()

    def sample(self):
        for process in self._cluster.processes(""):
            with contextlib.suppress(psutil.Error), process.oneshot():
                memory, role = process.memory_info(), _ROLES.search(" ".join(process.cmdline()))
                label = f"{role[0].strip('/ ') if role else process.name()} {process.pid}"
                private_mib = (memory.rss - memory.shared) / 2**20
                self._samples[label].append(
                    Sample(time.monotonic(), private_mib, process.num_fds())
                )
        self.sampled_at = time.monotonic()
        for name, replica in self._cluster.serving().items():
            self._counters[name] = replica["counters"]

    def engine_totals(self):
        totals = Counter()
        for counters in self._counters.values():
            totals.update({name: value for name, value in counters.items() if name[-2:] != "_s"})
        return totals

    def judge(self, early_period, late_period, tally):
        """Compare each process in two periods, each a start and an end."""
        rows = {}
        for label, samples in sorted(self._samples.items()):
            early, late = _median(samples, *early_period), _median(samples, *late_period)
            if not (early and late):
                continue
            rows[label] = {
                "private_mib": [round(early.private_mib, 1), round(late.private_mib, 1)],
                "descriptors": [early.descriptors, late.descriptors],
            }
            if late.private_mib - early.private_mib > MOST_GROWTH_MIB:
                tally.fail("memory", f"{label} grew: {rows[label]['private_mib']} MiB")
            if late.descriptors - early.descriptors > MOST_GROWTH_DESCRIPTORS:
                tally.fail("descriptors", f"{label} grew: {rows[label]['descriptors']}")
        if not rows:
            tally.fail("coverage", "No process was sampled both early and late")
        tally.figures["processes"] = rows


def _median(samples, start, end):
    chosen = [sample for sample in samples if start <= sample.taken_at <= end]
    return Sample(*map(statistics.median_low, zip(*chosen, strict=True))) if chosen else None
