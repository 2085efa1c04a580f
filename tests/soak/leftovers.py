"""Removes every name from an idle server, and checks that it then holds nothing."""

import contextlib

from tests.api.server import wait_for
from tests.soak.catalogue import TENANTS
from tests.soak.faults import NUM_REPLICAS


def check_pages(cluster, tally):
    """A page must be free, or hold a prefix that anybody may evict."""
    for query in ({}, *({"tenant": tenant} for tenant in TENANTS)):
        rows = cluster.http.get("/v1/adapters", params=query | {"limit": 1000}).json()["data"]
        stored = [row for row in rows if row["split"]] + [row for row in rows if row["version"]]
        for row in stored:
            cluster.http.delete(f"/v1/adapters/{row['name']}", params=query).raise_for_status()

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


def check_store(find_state_dir, tally):
    def count_files():
        state_dir, folders = find_state_dir(), ("names", "versions")
        return {f"stored_{name}": len(list(state_dir.glob(f"{name}/*"))) for name in folders}

    _await_zeros(count_files, 100, tally)


def _await_zeros(count, timeout_s, tally):
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not any(count().values()), timeout_s)
    left = count()
    tally.figures.setdefault("left_at_the_end", {}).update(left)
    if any(left.values()):
        tally.fail("pages", f"Still held {timeout_s} s after the last name was removed: {left}")
