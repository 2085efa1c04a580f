"""Revoking a key, a 90/10 split, and usage under `kill -9`, on a server with two ingresses."""

import contextlib
import json
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.operations.report import open_report
from benchmarks.operations.server import Server, serving

NUM_USERS = 10_000
NUM_REVOCATIONS, NUM_INGRESS_KILLS = 10, 3


class Answered(NamedTuple):
    at: float
    request_id: str
    num_tokens: int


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


@contextlib.contextmanager
def under_load(http: httpx.Client, tenant: str, num_clients: int = 16) -> Iterator[list[Answered]]:
    http.put(f"/v1/tenants/{tenant}").raise_for_status()
    headers = {"authorization": f"Bearer {http.post(f'/v1/tenants/{tenant}/keys').json()['key']}"}
    answered: list[Answered] = []
    stopped = threading.Event()

    def ask_until_stopped() -> None:
        while not stopped.is_set():
            body = {"prompt": [5, 6], "max_tokens": random.randint(1, 4)}
            with contextlib.suppress(httpx.HTTPError):
                reply = http.post("/v1/completions", json=body, headers=headers).raise_for_status()
                request_id, usage = reply.headers["x-request-id"], reply.json()["usage"]
                answered.append(Answered(time.monotonic(), request_id, usage["total_tokens"]))

    with ThreadPoolExecutor(num_clients) as clients:
        for _ in range(num_clients):
            clients.submit(ask_until_stopped)
        try:
            wait_for_more(answered)
            yield answered
        finally:
            stopped.set()


def wait_for_more(answered: list[Answered], count: int = 100) -> None:
    wanted = len(answered) + count
    while len(answered) < wanted:
        time.sleep(0.1)


def kill(server: Server, title: str) -> None:
    victims = server.find_processes(title)
    assert victims, title
    for process in victims:
        process.kill()


def compare_usage(http: httpx.Client, tenant: str, answered: list[Answered]) -> dict[str, float]:
    (row,) = http.get(f"/v1/usage?tenant={tenant}&group_by=").raise_for_status().json()["data"]
    return {
        "replies": len(answered),
        "requests in usage": row["requests"],
        "tokens in replies": sum(each.num_tokens for each in answered),
        "tokens in usage": row["prompt_tokens"] + row["completion_tokens"],
    }


def kill_ingresses(server: Server, state_dir: str, tenant: str) -> dict[str, float]:
    """A request's log line is stored after its usage, so the lines that are lost bound the loss."""
    while len(server.find_processes("loramux:Ingress")) < 2:
        time.sleep(0.5)
    with under_load(server.http, tenant) as answered:
        time.sleep(random.random())
        kill(server, "loramux:Ingress")
        killed_at = time.monotonic()
    server.wait_until_healthy()
    time.sleep(3)  # for what a new ingress has answered
    files = Path(state_dir).glob("logs/requests/*/*.jsonl")
    logged = {json.loads(line)["id"] for file in files for line in file.read_text().splitlines()}
    lost_from = min((e.at for e in answered if e.request_id not in logged), default=killed_at)
    usage = compare_usage(server.http, tenant, answered)
    return usage | {"age of the oldest that was lost, s": round(killed_at - lost_from, 2)}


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
            with under_load(http, "steady") as answered:
                for title in ("ShardActor", "loramux:Router"):
                    kill(server, title)
                    wait_for_more(answered)

        with serving(state_dir, ingress_replicas=2) as server:
            usage = compare_usage(server.http, "steady", answered)
            report["After a killed replica, a killed router and a clean stop"] = usage
            pairs = zip(sides, list_sides(server.http), strict=True)
            report["Users who changed sides over the restart"] = sum(a != b for a, b in pairs)
            report["Both ingresses killed"] = [
                kill_ingresses(server, state_dir, f"unlucky-{number}")
                for number in range(NUM_INGRESS_KILLS)
            ]


if __name__ == "__main__":
    main()
