"""The fleet's Prometheus metrics. They live in the router, so every ingress gives the same ones.

No series is labelled by adapter: their number depends on the tenants, the replicas and the splits.
"""

import dataclasses
import re
import time
from collections.abc import Iterable, Iterator
from itertools import islice

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from loramux.adapters.registry.name_index import NameIndex
from loramux.config import DEFAULT_TENANT, Settings
from loramux.engine.messages import EngineCounters
from loramux.router.fair_queue import FairQueue
from loramux.router.fleet import Fleet, count_adapters, count_pages
from loramux.transport.messages import Lease, Usage

MAX_LISTED_ADAPTERS = 256

_WAIT_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
_GAP_BUCKETS_S = (0.002, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.2, 0.5, 1, 5)


def keep_gateway_metrics(rendered: bytes) -> bytes:
    """Only those that the Kubernetes inference gateway reads. They tell nothing of any tenant."""
    return b"".join(re.findall(rb"(?m)^(?:# \w+ )?vllm:.*\n", rendered))


class Metrics(Collector):
    def __init__(
        self, settings: Settings, fleet: Fleet, queue: FairQueue, names: NameIndex
    ) -> None:
        self._settings, self._fleet, self._queue, self._names = settings, fleet, queue, names
        self._registry = registry = CollectorRegistry(auto_describe=False)
        self._by_side: dict[tuple[str, ...], int] = {}
        registry.register(self)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"loramux_{name}_seconds", meaning, buckets=buckets, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"loramux_{name}", meaning, labels, registry=registry)

        self.queue_time = histogram("queue", "Wait for a grant on a replica", _WAIT_BUCKETS_S)
        self._first_token = histogram(
            "time_to_first_token", "From a request's arrival to its first token", _WAIT_BUCKETS_S
        )
        self._token_gap = histogram(
            "time_between_tokens", "Each sequence's mean gap between tokens", _GAP_BUCKETS_S
        )
        self._tokens = counter("tokens", "Tokens of sequences that have ended", "tenant", "kind")
        self._failovers = counter("failovers", "Sequences that lost their replica")
        self.refusals = counter("refusals", "Requests that the router turned away", "code")

    def record(self, tenant: str, usage: Usage) -> None:
        self._tokens.labels(tenant, "prompt").inc(usage.prompt_tokens)
        self._tokens.labels(tenant, "generated").inc(usage.generated_tokens)
        if usage.first_token_s is not None:
            self._first_token.observe(usage.first_token_s)
        if usage.mean_token_gap_s is not None:
            self._token_gap.observe(usage.mean_token_gap_s)
        if usage.replica_lost:
            self._failovers.inc()

    def count_side(self, lease: Lease, failed: bool) -> None:
        if lease.owner and lease.name and lease.side:
            key = lease.owner, lease.name, lease.side, "error" if failed else "ok"
            self._by_side[key] = self._by_side.get(key, 0) + 1

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("loramux_registered_adapters", "Names stored", len(self._names))
        yield GaugeMetricFamily("loramux_queued_sequences", "In the router", len(self._queue))
        yield self._collect_splits()
        yield from self._collect_replicas()
        yield from self._collect_for_gateway()

    def _collect_splits(self) -> Metric:
        """A side's series exist for as long as it does."""
        keys = [
            (owner, name, side.adapter, outcome)
            for (owner, name), split in self._names.splits.items()
            for side in split
            for outcome in ("ok", "error")
        ]
        self._by_side = {key: self._by_side.get(key, 0) for key in keys}
        family = CounterMetricFamily(
            "loramux_split_requests",
            "Requests to a split that have ended, by the side that had them",
            labels=["tenant", "split", "side", "outcome"],
        )
        for key, count in self._by_side.items():
            family.add_metric(key, count)
        return family

    def _collect_replicas(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str, label: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"loramux_{name}", meaning, labels=["replica", label])

        pages = gauge("pool_pages", "Pages of the pool, by use", "use")
        adapters = gauge("resident_adapters", "Adapter versions, by tier", "tier")
        sequences = gauge("engine_sequences", "Sequences in the engine", "state")
        totals = {
            field.name: CounterMetricFamily(
                "loramux_engine_" + re.sub("_s$", "_seconds", field.name),
                f"The engine's {field.name} since it started",
                labels=["replica"],
            )
            for field in dataclasses.fields(EngineCounters)
        }
        for name, report in self._fleet.live_reports.items():
            status = report.status
            for use, count in count_pages(report).items():
                pages.add_metric([name, use], count)
            for tier, count in count_adapters(report).items():
                adapters.add_metric([name, tier], count)
            sequences.add_metric([name, "running"], status.num_running)
            sequences.add_metric([name, "waiting"], status.num_waiting)
            for field_name, family in totals.items():
                family.add_metric([name], getattr(status.counters, field_name))
        yield from (pages, adapters, sequences, *totals.values())

    def _collect_for_gateway(self) -> Iterator[Metric]:
        """What the Kubernetes inference gateway reads from vLLM, with the fleet as one server."""
        reports = list(self._fleet.live_reports.values())
        statuses = [report.status for report in reports]
        num_pages = max(1, sum(report.limits.num_pages for report in reports))
        for name, value in (
            ("num_requests_waiting", len(self._queue) + sum(s.num_waiting for s in statuses)),
            ("num_requests_running", sum(status.num_running for status in statuses)),
            ("kv_cache_usage_perc", sum(status.kv_pages for status in statuses) / num_pages),
        ):
            family = GaugeMetricFamily(f"vllm:{name}", "As in vLLM", labels=["model_name"])
            family.add_metric([self._settings.base_name], value)
            yield family

        labels = {
            "max_lora": str(self._settings.max_sequences * len(reports)),
            "running_lora_adapters": self._list(v for s in statuses for v in s.pool_versions),
            "waiting_lora_adapters": self._list(t.version for t in self._queue if t.version),
        }
        family = GaugeMetricFamily("vllm:lora_requests_info", "As in vLLM", labels=list(labels))
        family.add_metric(list(labels.values()), time.time())
        yield family

    def _list(self, versions: Iterable[str]) -> str:
        keys = (key for version in set(versions) for key in self._names.pointing_to(version))
        shared = (name for owner, name in keys if owner == DEFAULT_TENANT)
        return ",".join(sorted(islice(shared, MAX_LISTED_ADAPTERS)))
