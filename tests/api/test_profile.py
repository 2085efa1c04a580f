"""`POST /v1/profile`, against a real engine."""

import contextlib
import gzip
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from loramux.transport import profiler
from tests.api.checks import answers_like
from tests.api.echo_engine import EchoEngine
from tests.api.server import Server, wait_for


def count_events(trace):
    events = json.loads(trace)["traceEvents"]
    return Counter(each["name"] for each in events if each.get("cat") != "gpu_user_annotation")


@contextlib.contextmanager
def keeping_busy(server):
    """Sends one greedy request over and over, and checks that each gets the same answer."""
    ended, body = threading.Event(), {"prompt": [5, 6], "temperature": 0, "max_tokens": 8}

    def ask():
        return server.http.post("/v1/completions", json=body).json()["choices"]

    def repeat(expected):
        while not ended.is_set():
            assert ask() == expected

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(repeat, ask())
        try:
            yield
        finally:
            ended.set()
        asking.result()


def test_a_trace_holds_the_steps_asked_for_with_their_operators(server):
    with keeping_busy(server):
        for steps in (1, 3):
            response = server.http.post("/v1/profile", json={"steps": steps, "seconds": 30})
            events = count_events(gzip.decompress(response.content))
            assert events["Engine.step"] == steps and events["aten::mm"] >= steps
            assert response.headers["x-num-steps"] == str(steps)


def test_one_recording_runs_at_a_time_and_ends_with_its_seconds(server):
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(server.http.post, "/v1/profile", json={"seconds": 1}) for _ in "ab"]
        first, second = sorted((call.result() for call in calls), key=lambda r: r.status_code)
    assert (first.status_code, first.headers["x-num-steps"]) == (200, "0")
    assert (second.status_code, "already recording" in second.text) == (429, True)


@pytest.mark.parametrize(
    ("target", "name", "value", "status", "cause"),
    [
        (profiler, "MAX_TRACE_BYTES", 100, 413, "fewer steps"),
        (torch.profiler.profile, "start", lambda _: 1 / 0, 503, "profiler failed: division"),
    ],
)
def test_a_recording_that_fails_leaves_the_engine_serving(
    server, zoo, monkeypatch, target, name, value, status, cause
):
    monkeypatch.setattr(target, name, value)
    response = server.http.post("/v1/profile", json={"seconds": 0.1})
    assert (response.status_code, cause in response.text) == (status, True)
    assert answers_like(server.client, "rank_3", zoo["rank_3"])


@pytest.mark.parametrize(
    ("query", "body", "cause"),
    [
        ("", {"steps": profiler.MAX_STEPS + 1}, "steps"),
        ("", {"seconds": profiler.MAX_SECONDS + 1}, "seconds"),
        ("", {"replica": "other"}, "there are replica0"),
        ("?steps=5", {}, "'steps' in the JSON body"),
    ],
)
def test_what_cannot_be_recorded_is_refused(server, query, body, cause):
    response = server.http.post(f"/v1/profile{query}", json=body)
    assert (response.status_code, cause in response.text) == (400, True)


def test_only_an_admin_records_and_a_replica_that_dies_meanwhile_is_a_503(zoo, tmp_path):
    tenants = {"root": {"keys": ["root"], "admin": True}, "alice": {"keys": ["alice"]}}
    with Server(zoo.base("llama"), tmp_path, EchoEngine, tenants=tenants) as server:

        def record(key):
            headers = {"authorization": f"Bearer {key}"}
            return server.http.post("/v1/profile", json={}, headers=headers).status_code

        assert (record("nobody"), record("alice")) == (401, 403)
        with ThreadPoolExecutor() as pool:
            recording = pool.submit(record, "root")
            wait_for(lambda: server.replicas["replica0"].host._recording)
            server.kill_replica(server.replicas["replica0"])
            assert recording.result() == 503


@pytest.mark.gpu
def test_a_trace_on_a_gpu_holds_the_kernels_of_its_graphs(zoo, tmp_path):
    with Server(zoo.base("llama"), tmp_path, device="cuda") as server, keeping_busy(server):
        response = server.http.post("/v1/profile", json={"steps": 20, "seconds": 30})
    events = json.loads(gzip.decompress(response.content))["traceEvents"]
    launches = {each["args"]["correlation"] for each in events if "GraphLaunch" in each["name"]}
    kernels = [each for each in events if each.get("cat") == "kernel"]
    assert any(each["args"]["correlation"] in launches for each in kernels)
