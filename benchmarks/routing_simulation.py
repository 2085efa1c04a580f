"""A simulation: the real routing policy and engines, on stand-in shards and a simulated clock.

    python -m benchmarks.routing_simulation

Requests have workload W's lengths and Poisson arrivals. Their adapters follow Zipf's law over a
catalogue ten times what one replica holds. Two simpler policies run beside ours.
"""

import argparse
import heapq
import itertools
import random
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.stand_in_shards import StandInShards
from loramux import SamplingParams
from loramux.adapters.ref import AdapterRef
from loramux.bench.load_generator import Percentiles
from loramux.bench.workload import MAX_LENGTH, MIN_LENGTH, draw_adapters
from loramux.config import EngineSettings
from loramux.engine.engine import Engine
from loramux.engine.messages import Output, Request
from loramux.router.policy import AffinityPolicy, ReplicaLoad
from loramux.transport.messages import Ticket
from loramux.transport.reporter import REPORT_INTERVAL_S

SETTINGS = EngineSettings()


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


class _Replica:
    """An engine with a clock of its own, which its steps move ahead of the simulation's."""

    def __init__(self, name: str, capacity: int) -> None:
        self.name = name
        self.now_s = 0.0
        self.is_stepping = False
        self.shards = StandInShards(SETTINGS, capacity, lambda: self.now_s, self._sleep)
        self.engine = Engine(self.shards)

    def _sleep(self, seconds: float) -> None:
        self.now_s += seconds


class Simulation:
    def __init__(
        self, policy: AffinityPolicy, num_replicas: int, capacity: int, warm_up_s: float
    ) -> None:
        self._policy, self._warm_up_s = policy, warm_up_s
        self._replicas = {str(i): _Replica(str(i), capacity) for i in range(num_replicas)}
        for name in self._replicas:
            policy.replica(name).accepting = True
        self._now_s = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._unanswered: dict[str, Arrival] = {}
        self._loads_in_warm_up = 0
        self._batch_adapters: list[int] = []
        self._first_token_s: list[float] = []

    def run(self, arrivals: list[Arrival]) -> Outcome:
        self._end_s = arrivals[-1].at_s
        self._at(self._warm_up_s, self._end_warm_up)
        for arrival in arrivals:
            self._at(arrival.at_s, partial(self._arrive, arrival))
        for tick in range(int(self._end_s / REPORT_INTERVAL_S)):
            self._at(tick * REPORT_INTERVAL_S, self._report)
        while self._events:
            self._now_s, _, happen = heapq.heappop(self._events)
            happen()
        return Outcome(
            self._count_loads() - self._loads_in_warm_up,
            statistics.fmean(self._batch_adapters),
            Percentiles.of(self._first_token_s),
        )

    def _at(self, time_s: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time_s, next(self._order), happen))

    def _count_loads(self) -> int:
        return sum(r.engine.status().counters.adapter_uploads for r in self._replicas.values())

    def _end_warm_up(self) -> None:
        self._loads_in_warm_up = self._count_loads()

    def _report(self) -> None:
        for name, replica in self._replicas.items():
            status, load = replica.engine.status(), self._policy.replica(name)
            load.pool_versions, load.host_versions = set(status.pool_versions), status.host_versions

    def _arrive(self, arrival: Arrival) -> None:
        self._unanswered[arrival.ticket.id] = arrival
        self._policy.queue.add(arrival.ticket)
        self._dispatch()

    def _dispatch(self) -> None:
        for grant in self._policy.dispatch():
            replica, arrival = self._replicas[grant.replica], self._unanswered[grant.id]
            request = Request(
                id=grant.id,
                prompt_token_ids=[0] * arrival.prompt_len,
                params=SamplingParams(max_tokens=arrival.output_len),
                adapter=AdapterRef(str(grant.ticket.version), ""),
            )
            replica.engine.add(request)
            if not replica.is_stepping:
                replica.is_stepping = True
                self._at(self._now_s, partial(self._step, replica, []))

    def _step(self, replica: _Replica, outputs: list[Output]) -> None:
        """Hear the outputs of the step that has just ended, and take the next."""
        for output in outputs:
            assert output.error is None, output.error
            arrival = self._unanswered.pop(output.request_id, None)
            if arrival and arrival.at_s >= self._warm_up_s:
                self._first_token_s.append(self._now_s - arrival.at_s)
            if output.finish_reason:
                self._policy.release(output.request_id)
                self._dispatch()
        replica.now_s, replica.is_stepping = self._now_s, replica.engine.has_work
        if replica.is_stepping:
            outputs = replica.engine.step()
            if outputs and self._warm_up_s <= self._now_s <= self._end_s:
                self._batch_adapters.append(replica.shards.adapters_in_step)
            self._at(replica.now_s, partial(self._step, replica, outputs))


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
                kind(SETTINGS.max_sequences, {}), count, arguments.capacity, arguments.seconds / 2
            )
            loads, per_batch, (p50, p99) = simulation.run(arrivals)
            waits = f"{1000 * p50:.0f} / {1000 * p99:.0f} ms"
            print(f"| {count} | {name} | {loads:,} | {per_batch:.1f} | {waits} |", flush=True)


if __name__ == "__main__":
    main()
