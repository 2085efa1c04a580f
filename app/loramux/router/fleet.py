"""The fleet: every engine replica, as its last report to the router described it.

A replica is `serving` while it may be sent new sequences, `draining` while it finishes its last
ones before it stops, and `lost` from when an ingress's call to it fails until it reports again.
One that sends no report for `SILENCE_LIMIT_S` is forgotten.
"""

import dataclasses
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from loramux.engine.messages import EngineLimits
from loramux.router.policy import AffinityPolicy
from loramux.standby import Standby
from loramux.transport.messages import SILENCE_LIMIT_S, Report

SUSPENSION_S = 2.0
"""A lost replica stays lost this long, since a report that it sent before dying may yet come."""
RATE_WINDOW_S = 1.0
STALL_S = 3.0
"""A replica that ends no step, or sends no report, for this long is shown as stalled."""


@dataclass
class Member:
    """One replica. `counted_at` and `counted_tokens` mark where its rate's window began."""

    report: Report
    heard_at: float
    counted_at: float
    counted_tokens: int
    tokens_per_s: float = 0.0
    state: Literal["serving", "draining", "lost"] = "serving"
    barred_until: float = 0.0


class Fleet:
    def __init__(self, policy: AffinityPolicy, clock: Callable[[], float]) -> None:
        self.members: dict[str, Member] = {}
        self.limits: EngineLimits | None = None
        """Those of the replica that reported last."""
        self.standby = Standby()
        """What all should be in. A restarted router learns it from their reports."""
        self._policy = policy
        self._clock = clock

    @property
    def is_serving(self) -> bool:
        return any(member.state == "serving" for member in self.members.values())

    @property
    def live_reports(self) -> dict[str, Report]:
        return {name: each.report for name, each in self.members.items() if each.state != "lost"}

    def hear(self, name: str, report: Report, draining: bool) -> None:
        now, num_tokens = self._clock(), report.status.counters.generated_tokens
        member = self.members.setdefault(name, Member(report, now, now, num_tokens))
        member.report, member.heard_at, self.limits = report, now, report.limits
        if report.standby.serial > self.standby.serial:
            self.standby = report.standby
        if now - member.counted_at >= RATE_WINDOW_S:
            member.tokens_per_s = (num_tokens - member.counted_tokens) / (now - member.counted_at)
            member.counted_at, member.counted_tokens = now, num_tokens
        if now >= member.barred_until:
            member.state = "draining" if draining else "serving"
        load = self._policy.replica(name)
        load.accepting = member.state == "serving"
        load.pool_versions = set(report.status.pool_versions)
        load.host_versions = report.status.host_versions

    def change_standby(self, changes: Mapping[str, Any]) -> Standby:
        # From the wall clock, to be later than any that this router has not heard of yet.
        serial = max(self.standby.serial + 1, time.time_ns())
        self.standby = self.standby._replace(**changes, serial=serial)
        return self.standby

    def suspend(self, name: str) -> None:
        """Give `name` no more grants until it shows that it is alive."""
        if member := self.members.get(name):
            member.state, member.tokens_per_s = "lost", 0.0
            member.barred_until = self._clock() + SUSPENSION_S
            self._policy.replica(name).accepting = False

    def remove(self, name: str) -> None:
        self.members.pop(name, None)
        load = self._policy.replica(name)
        load.accepting = False
        if not load.num_granted:
            del self._policy.replicas[name]

    def drop_silent(self) -> None:
        for name in list(self._policy.replicas):
            member = self.members.get(name)
            if member is None or self._clock() - member.heard_at > SILENCE_LIMIT_S:
                self.remove(name)

    def residency(self, version: str) -> dict[str, str]:
        """For each replica that holds `version`: `pool` or `host`."""
        return {
            name: "pool" if version in report.status.pool_versions else "host"
            for name, report in self.live_reports.items()
            if version in report.status.pool_versions or version in report.status.host_versions
        }

    def describe(self) -> list[dict[str, Any]]:
        now = self._clock()
        return [_describe(name, member, now) for name, member in sorted(self.members.items())]


def count_pages(report: Report) -> dict[str, int]:
    status = report.status
    return {
        "kv": status.kv_pages,
        "cached_prefixes": status.cached_prefix_pages,
        "adapters": status.adapter_pages,
        "free": status.free_pages,
    }


def count_adapters(report: Report) -> dict[str, int]:
    status = report.status
    return {
        "running": len(status.running_versions),
        "pool": len(status.pool_versions),
        "host": len(status.host_versions),
    }


def _describe(name: str, member: Member, now: float) -> dict[str, Any]:
    status = member.report.status
    quiet_s = now - member.heard_at + member.report.step_s
    is_stalled = quiet_s >= STALL_S
    return {
        "name": name,
        "state": member.state,
        "stalled_s": round(quiet_s, 1) if is_stalled else 0.0,
        **dataclasses.asdict(member.report.limits),
        "num_running": status.num_running,
        "num_waiting": status.num_waiting,
        "tokens_per_s": 0.0 if is_stalled else round(member.tokens_per_s, 1),
        "pages": count_pages(member.report),
        "adapters": count_adapters(member.report),
        "host_cache_bytes": status.host_cache_bytes,
        "counters": dataclasses.asdict(status.counters),
    }
