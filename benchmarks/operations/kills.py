"""Usage under `kill -9`, on a server with two ingresses.

Each request has a tenant of its own, so that usage shows exactly which of them it lacks.
"""

import contextlib
import random
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx

from benchmarks.operations.report import open_report
from benchmarks.operations.server import Server, serving

NUM_CLIENTS, NUM_INGRESS_KILLS = 16, 3


class Answered(NamedTuple):
    at: float
    tenant: str
    num_tokens: int


def ask_as_new_tenant(http: httpx.Client) -> Answered:
    tenant = uuid.uuid4().hex
    http.put(f"/v1/tenants/{tenant}").raise_for_status()
    key = http.post(f"/v1/tenants/{tenant}/keys").raise_for_status().json()["key"]
    body = {"prompt": [5, 6], "max_tokens": random.randint(1, 4)}
    reply = http.post("/v1/completions", json=body, headers={"authorization": f"Bearer {key}"})
    num_tokens = reply.raise_for_status().json()["usage"]["total_tokens"]
    return Answered(time.monotonic(), tenant, num_tokens)


@contextlib.contextmanager
def under_load(http: httpx.Client) -> Iterator[list[Answered]]:
    answered: list[Answered] = []
    stopped = threading.Event()

    def ask_until_stopped() -> None:
        while not stopped.is_set():
            with contextlib.suppress(httpx.HTTPError):
                answered.append(ask_as_new_tenant(http))

    with ThreadPoolExecutor(NUM_CLIENTS) as clients:
        for _ in range(NUM_CLIENTS):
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


def read_tokens(http: httpx.Client) -> dict[str, int]:
    rows = http.get("/v1/usage?group_by=tenant").raise_for_status().json()["data"]
    return {row["tenant"]: row["prompt_tokens"] + row["completion_tokens"] for row in rows}


def compare(counted: dict[str, int], answered: list[Answered]) -> dict[str, float]:
    found = [each for each in answered if each.tenant in counted]
    return {
        "replies": len(answered),
        "missing": len(answered) - len(found),
        "miscounted": sum(counted[each.tenant] != each.num_tokens for each in found),
    }


def kill_ingresses(server: Server) -> dict[str, float]:
    while len(server.find_processes("loramux:Ingress")) < 2:
        time.sleep(0.5)
    with under_load(server.http) as answered:
        time.sleep(random.random())
        kill(server, "loramux:Ingress")
        killed_at = time.monotonic()
    server.wait_until_healthy()
    time.sleep(3)  # for what a new ingress has answered
    counted = read_tokens(server.http)
    lost_from = min((e.at for e in answered if e.tenant not in counted), default=killed_at)
    return compare(counted, answered) | {"oldest missing, s": round(killed_at - lost_from, 2)}


def main() -> None:
    report = open_report("kills", __doc__)
    with tempfile.TemporaryDirectory() as state_dir:
        with serving(state_dir, ingress_replicas=2) as server, under_load(server.http) as answered:
            for title in ("ShardActor", "loramux:Router"):
                kill(server, title)
                wait_for_more(answered)

        with serving(state_dir, ingress_replicas=2) as server:
            counted = read_tokens(server.http)
            unanswered = counted.keys() - {each.tenant for each in answered}
            outcome = compare(counted, answered) | {"counted without a reply": len(unanswered)}
            report["After a killed replica, a killed router and a clean stop"] = outcome
            outcomes = [kill_ingresses(server) for _ in range(NUM_INGRESS_KILLS)]
            report["Both ingresses killed"] = outcomes


if __name__ == "__main__":
    main()
