"""Start-up, listings and a month's usage, with 1,000 tenants and a year behind them.

Each tenant has a key and ten names, each name ten versions with metadata, and every name was used
on every day. Only the current versions have files, since nothing here reads the others'.
"""

import asyncio
import hashlib
import statistics
import tempfile
import time
from datetime import date, timedelta

import psutil

from benchmarks.measure import Report
from benchmarks.operations.report import open_report
from benchmarks.operations.server import SETTINGS, serving
from benchmarks.router import time_start_up
from loramux.adapters.sources.parse import parse_source
from loramux.adapters.store.manifest import Manifest, Revision
from loramux.adapters.store.store import AdapterStore
from loramux.adapters.store.tenant_files import StoredKey, StoredTenant
from loramux.adapters.store.usage_files import EntryName
from loramux.config import Settings, TenantTerms
from loramux.demo import DEMO_ADAPTERS
from loramux.gateway.state import open_store
from loramux.models.description import ModelDescription

TENANTS = [f"tenant-{number}" for number in range(1000)]
NAMES = [f"adapter-{number}" for number in range(10)]
NUM_REPEATS = 5
MONTH = "/v1/usage?start=2025-03-01&end=2025-03-31"
QUESTIONS = {
    "All tenants": "/v1/tenants",
    "A tenant's adapters": "/v1/adapters?tenant=tenant-7",
    "A name's history": "/v1/adapters/adapter-3?tenant=tenant-7",
    "A month, of one tenant": f"{MONTH}&tenant=tenant-7",
    "A month, by tenant": f"{MONTH}&group_by=tenant",
    "A month, by tenant and adapter": f"{MONTH}&group_by=tenant,adapter",
    "A month, by tenant, adapter and day": MONTH,
}


def fill(store: AdapterStore) -> None:
    def digest(*parts: object) -> str:
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    current = store.put(parse_source(DEMO_ADAPTERS["pirate"])).version
    for tenant in TENANTS:
        key = StoredKey(id="key-0", sha256=digest(tenant), created_at=0)
        store.tenants.write(StoredTenant(name=tenant, terms=TenantTerms(), keys=(key,)))
        for name in NAMES:
            versions = [current, *(digest(tenant, name, age)[:32] for age in range(9))]
            history = tuple(
                Revision(version=each, created_at=0, source="upload", metadata={"run": each})
                for each in versions
            )
            store.manifests.write(
                Manifest(tenant=tenant, name=name, current=current, history=history, updated_at=0)
            )
    usage = {tenant: dict.fromkeys(NAMES, (1200, 900_000, 400_000, 250_000)) for tenant in TENANTS}
    for number in range(365):
        day = date(2025, 1, 1) + timedelta(days=number)
        store.usage.write(EntryName(day.isoformat(), "earlier", number), usage)
    store.usage.fold()


def measure(report: Report, state_dir: str, label: str, questions: dict[str, str]) -> None:
    """CPU time is that of all the server's processes, and depends less on what else is running."""
    started_at, busy_before_s = time.monotonic(), count_busy_s()
    with serving(state_dir) as server:
        cpu_s = server.count_cpu_s()
        report[f"loramux serve, on {label}"] = {
            "s": round(time.monotonic() - started_at, 1),
            "CPU s": round(cpu_s, 1),
            "CPU s of other processes": round(count_busy_s() - busy_before_s - cpu_s, 1),
        }
        for question, path in questions.items():
            cpu_before_s = server.count_cpu_s()
            replies = [server.http.get(path).raise_for_status() for _ in range(NUM_REPEATS)]
            report[question] = {
                "s": round(statistics.median(each.elapsed.total_seconds() for each in replies), 3),
                "CPU s": round((server.count_cpu_s() - cpu_before_s) / NUM_REPEATS, 3),
                "bytes": len(replies[0].content),
            }


def count_busy_s() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def main() -> None:
    report = open_report("scale", __doc__)
    with tempfile.TemporaryDirectory() as state_dir:
        measure(report, state_dir, "an empty store", {})
        settings = Settings.parse({**SETTINGS, "state_dir": state_dir})
        description = ModelDescription.load(settings.model)
        fill(open_store(settings, description, durable=False))
        start_up_s = asyncio.run(time_start_up(settings, description))
        report["The router reads the full store, s"] = round(start_up_s, 1)
        measure(report, state_dir, "the full store", QUESTIONS)


if __name__ == "__main__":
    main()
