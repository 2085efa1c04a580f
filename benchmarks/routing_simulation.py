"""A simulation: the real routing policy on make-believe replicas, beside two simpler policies.

    python -m benchmarks.routing_simulation

Requests have workload W's lengths and Poisson arrivals. Their adapters follow Zipf's law over a
catalogue ten times what one replica holds. Step times are those of the stand-in engine.
"""

import argparse
import heapq
import itertools
import random
import statistics
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from benchmarks.stand_in_engine import step_seconds
from loramux.bench.load_generator import Percentiles
from loramux.bench.workload import MAX_LENGTH, MIN_LENGTH, draw_adapters
from loramux.router.policy import AffinityPolicy, ReplicaLoad
from loramux.transport.messages import Ticket
from loramux.transport.reporter import REPORT_INTERVAL_S

MAX_SEQUENCES, MAX_BATCH_TOKENS = 256, 2048
ADAPTER_LOAD_S = 0.1  # an assumption: reading, packing and uploading 84 MB, beside the steps


class RoundRobin(AffinityPolicy):
    _turn = 0

    def choose(self, ticket: Ticket, replicas: list[ReplicaLoad]) -> ReplicaLoad:
        with_room = [each for each in replicas if each.num_granted < self.grants_per_replica]
        self._turn += 1
        return with_room[self._turn % len(with_room)]


class LeastLoaded(AffinityPolicy):
    def choose(self, ticket: Ticket, replicas: list[ReplicaLoad]) -> ReplicaLoad:
        return min(replicas, key=lambda replica: replica.num_granted)


POLICIES = {"round robin": RoundRobin, "least loaded": LeastLoaded, "affinity": AffinityPolicy}


class Arrival(NamedTuple):
    ticket: Ticket
    at_s: float
    prompt_len: int
    output_len: int


class Outcome(NamedTuple):
    """Over the time after the warm-up."""

    adapter_loads: int
    adapters_per_batch: float
    first_token_s: Percentiles


@dataclass
class _Replica:
    ready_at: OrderedDict[str | None, float] = field(default_factory=OrderedDict)
    """The adapters that it holds, least recently used first."""
    wanted: Counter[str | None] = field(default_factory=Counter)
    running: Counter[str | None] = field(default_factory=Counter)
    waiting: list[Arrival] = field(default_factory=list)
    ending: defaultdict[int, list[Arrival]] = field(default_factory=lambda: defaultdict(list))
    num_running: int = 0
    num_steps: int = 0
    is_stepping: bool = False


class Simulation:
    def __init__(
        self, policy: AffinityPolicy, num_replicas: int, capacity: int, warm_up_s: float
    ) -> None:
        self._policy, self._capacity, self._warm_up_s = policy, capacity, warm_up_s
        self._replicas = {str(index): _Replica() for index in range(num_replicas)}
        for name in self._replicas:
            policy.replica(name).accepting = True
        self._now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._arrivals: dict[str, Arrival] = {}
        self._num_loads = 0
        self._batch_adapters: list[int] = []
        self._first_token_s: list[float] = []

    def run(self, arrivals: list[Arrival]) -> Outcome:
        self._end_s = arrivals[-1].at_s
        for arrival in arrivals:
            self._at(arrival.at_s, partial(self._arrive, arrival))
        for tick in range(int(self._end_s / REPORT_INTERVAL_S)):
            self._at(tick * REPORT_INTERVAL_S, self._report)
        while self._events:
            self._now, _, happen = heapq.heappop(self._events)
            happen()
        return Outcome(
            self._num_loads,
            statistics.fmean(self._batch_adapters),
            Percentiles.of(self._first_token_s),
        )

    def _at(self, time_s: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time_s, next(self._order), happen))

    def _report(self) -> None:
        for name, replica in self._replicas.items():
            self._policy.replica(name).pool_versions = set(filter(None, replica.ready_at))

    def _arrive(self, arrival: Arrival) -> None:
        self._arrivals[arrival.ticket.id] = arrival
        self._policy.queue.add(arrival.ticket)
        self._dispatch()

    def _dispatch(self) -> None:
        for grant in self._policy.dispatch():
            replica = self._replicas[grant.replica]
            replica.waiting.append(self._arrivals.pop(grant.id))
            replica.wanted[grant.ticket.version] += 1
            self._load(replica, grant.ticket.version)
            if not replica.is_stepping:
                replica.is_stepping = True
                self._at(self._now, partial(self._step, replica))

    def _load(self, replica: _Replica, version: str | None) -> None:
        """Adapters in use are never evicted, so they may exceed the capacity."""
        if version not in replica.ready_at:
            replica.ready_at[version] = self._now + ADAPTER_LOAD_S
            self._num_loads += self._now >= self._warm_up_s
            idle = (each for each in replica.ready_at if not replica.wanted[each])
            for each in list(
                itertools.islice(idle, max(0, len(replica.ready_at) - self._capacity))
            ):
                del replica.ready_at[each]

    def _step(self, replica: _Replica) -> None:
        for arrival in (ended := replica.ending.pop(replica.num_steps, [])):
            version = arrival.ticket.version
            replica.num_running -= 1
            replica.wanted[version] -= 1
            replica.running -= Counter([version])
            replica.ready_at.move_to_end(version)
            self._policy.release(arrival.ticket.id)
        if ended:
            self._dispatch()
        if not replica.num_running and not replica.waiting:
            replica.is_stepping = False
            return

        num_decoding, started = replica.num_running, self._admit(replica)
        num_prompt_tokens = sum(arrival.prompt_len for arrival in started)
        ends_at = self._now + step_seconds(num_decoding, num_prompt_tokens, len(replica.running))
        if self._warm_up_s <= self._now <= self._end_s:
            self._batch_adapters.append(len(replica.running))
        self._first_token_s += [ends_at - a.at_s for a in started if a.at_s >= self._warm_up_s]
        replica.num_steps += 1
        self._at(ends_at, partial(self._step, replica))

    def _admit(self, replica: _Replica) -> list[Arrival]:
        started, num_tokens = [], replica.num_running
        for arrival in list(replica.waiting):
            num_tokens += arrival.prompt_len
            if replica.num_running == MAX_SEQUENCES or num_tokens > MAX_BATCH_TOKENS:
                break
            if replica.ready_at[arrival.ticket.version] > self._now:
                num_tokens -= arrival.prompt_len
                continue
            replica.waiting.remove(arrival)
            replica.num_running += 1
            replica.running[arrival.ticket.version] += 1
            replica.ending[replica.num_steps + arrival.output_len].append(arrival)
            started.append(arrival)
        return started


def make_arrivals(catalogue: int, requests_per_s: float, seconds: float) -> list[Arrival]:
    rng = random.Random(0)
    adapters = draw_adapters(f"zipf:{catalogue}", int(requests_per_s * seconds), rng)
    times = itertools.accumulate(rng.expovariate(requests_per_s) for _ in adapters)
    length = partial(rng.randint, MIN_LENGTH, MAX_LENGTH)
    return [
        Arrival(Ticket(str(index), "default", str(adapter)), at_s, length(), length())
        for index, (adapter, at_s) in enumerate(zip(adapters, times, strict=True))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicas", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--capacity", type=int, default=100, help="adapters that a replica holds")
    parser.add_argument("--rate", type=float, default=30, help="requests a second for each replica")
    parser.add_argument("--seconds", type=float, default=120, help="the first half is warm-up")
    arguments = parser.parse_args()
    print("| Replicas | Policy | Adapter loads | Adapters per batch | First token, p50 / p99 |")
    print("|---:|---|---:|---:|---:|")
    for count in arguments.replicas:
        arrivals = make_arrivals(10 * arguments.capacity, arguments.rate * count, arguments.seconds)
        for name, kind in POLICIES.items():
            simulation = Simulation(
                kind(MAX_SEQUENCES, {}), count, arguments.capacity, arguments.seconds / 2
            )
            loads, per_batch, (p50, p99) = simulation.run(arrivals)
            waits = f"{1000 * p50:.0f} / {1000 * p99:.0f} ms"
            print(f"| {count} | {name} | {loads:,} | {per_batch:.1f} | {waits} |", flush=True)


if __name__ == "__main__":
    main()
