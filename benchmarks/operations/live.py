"""Revoking a key, and a 90/10 split over a restart, on a server with two ingresses."""

import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks.operations.report import open_report
from benchmarks.operations.server import serving

NUM_USERS, NUM_REVOCATIONS = 10_000, 10


def time_revocation(http: httpx.Client) -> float:
    """From the revocation's sending to the last answer that the key still gets."""
    made = http.post("/v1/tenants/acme/keys").json()
    headers = {"authorization": f"Bearer {made['key']}"}

    def is_accepted() -> bool:
        return http.get("/v1/status/summary", headers=headers).is_success

    assert all(is_accepted() for _ in range(20))  # so every ingress knows it
    time.sleep(random.random())
    revoked_at = accepted_at = time.monotonic()
    http.delete(f"/v1/tenants/acme/keys/{made['id']}").raise_for_status()
    while time.monotonic() - accepted_at < 2.5:
        if is_accepted():
            accepted_at = time.monotonic()
    return accepted_at - revoked_at


def list_sides(http: httpx.Client) -> list[str]:
    def ask(user: int) -> str:
        body = {"model": "canary", "prompt": [5], "max_tokens": 1, "user": f"user-{user}"}
        return http.post("/v1/completions", json=body).raise_for_status().json()["model"]

    with ThreadPoolExecutor(96) as clients:
        return list(clients.map(ask, range(NUM_USERS)))


def main() -> None:
    report = open_report("live", __doc__)
    with tempfile.TemporaryDirectory() as state_dir:
        with serving(state_dir, ingress_replicas=2) as server:
            http = server.http
            http.put("/v1/tenants/acme").raise_for_status()
            times_s = [round(time_revocation(http), 2) for _ in range(NUM_REVOCATIONS)]
            report["A revoked key worked for, s"] = times_s
            split = [{"adapter": "pirate", "weight": 90}, {"adapter": "poet", "weight": 10}]
            http.post("/v1/adapters", json={"name": "canary", "split": split}).raise_for_status()
            sides = list_sides(http)
            report[f"Of {NUM_USERS:,} users, on the 10% side"] = sides.count("poet")

        with serving(state_dir, ingress_replicas=2) as server:
            pairs = zip(sides, list_sides(server.http), strict=True)
            report["Users who changed sides over the restart"] = sum(a != b for a, b in pairs)


if __name__ == "__main__":
    main()
