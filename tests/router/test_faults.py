"""Crashes at chosen moments, without Ray. tests/serve kills real processes."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

from loramux.adapters.registry.name_index import NameIndex
from loramux.adapters.store import lock as store_lock
from loramux.errors import ModelChangedError, SettingsError
from loramux.gateway.state import open_store
from loramux.router import sessions
from loramux.router.router import Router
from loramux.transport import router_client
from tests.api.checks import Stream, answers_like, complete
from tests.api.echo_engine import EchoEngine
from tests.api.server import Server, wait_for
from tests.api.test_chat import SCHEMA, chat

PROMPT = list(range(50, 70))


@pytest.fixture
def server(zoo, tmp_path):
    with Server(zoo.base("llama"), tmp_path, adapter_dirs=[zoo.folder / "adapters"]) as server:
        server.client = server.client_for("none", strict=False)
        yield server


@pytest.fixture
def echo(zoo, tmp_path):
    with Server(zoo.base("llama"), tmp_path, EchoEngine, max_sequences=2) as server:
        server.client = server.client_for("none", strict=False)
        yield server


def crash(server, steps_left):
    """Kill the newest replica, and start its replacement once the router knows."""
    dead = list(server.replicas.values())[-1]
    server.kill_replica(dead)
    wait_for(lambda: server.http.get("/health").status_code == 503)
    return server.add_replica(steps_left)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.0, "seed": 5},
        {"temperature": 1.0, "seed": -5, "frequency_penalty": 1.0},
        {"model": "alora", "extra": {"repetition_penalty": 1.5}},
    ],
    ids=["greedy", "seeded", "penalised", "activated"],
)
def test_a_stream_continues_on_the_replacement_as_if_undisturbed(server, options):
    options = {"model": "rank_3", "prompt": [*PROMPT, 7, 8, 9, 20], "max_tokens": 24, **options}
    expected = complete(server.client, **options).choices[0]
    server.allow_steps(5)
    stream = Stream(server.client, **options).read(5)
    crash(server, steps_left=7)
    stream.read(12)
    crash(server, steps_left=100)
    assert (stream.read().token_ids, stream.text) == (expected.token_ids, expected.text)
    assert server.metrics()["loramux_failovers_total",] == 2


def test_constrained_output_stays_valid_through_a_failover(server):
    response_format = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    server.allow_steps(6)
    chunks = chat(
        server.client, response_format=response_format, temperature=2, stream=True, max_tokens=60
    )
    text = next(chunks).choices[0].delta.content
    wait_for(lambda: server.replicas["replica0"].engine.steps_left == 0)
    crash(server, steps_left=100)
    text += "".join(chunk.choices[0].delta.content for chunk in chunks)
    jsonschema.validate(json.loads(text), SCHEMA)


def test_constrained_output_stays_valid_through_preemption(zoo, tmp_path):
    response_format = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    settings = {"pool_bytes": "96KiB", "max_model_len": 96, "prefix_cache": False}
    with Server(zoo.base("llama"), tmp_path, **settings) as server:
        reply = chat(
            server.client, response_format=response_format, temperature=2, n=12, max_tokens=60
        )
        for choice in reply.choices:
            jsonschema.validate(json.loads(choice.message.content), SCHEMA)
        wait_for(lambda: server.metrics()["loramux_engine_preemptions_total", "replica0"] > 0, 30)


def test_a_request_that_keeps_killing_replicas_fails_after_three(echo):
    echo.allow_steps(1)
    stream = Stream(echo.client, "base", PROMPT, 50).read(1)
    for count in (2, 3):
        crash(echo, steps_left=1)
        stream.read(count)
    echo.kill_replica(echo.replicas["replica2"])
    with pytest.raises(openai.APIError, match="3 replicas died"):
        stream.read()


def test_replicas_that_were_dead_already_do_not_count_against_a_request(echo):
    for replica in [echo.replicas["replica0"], *(echo.add_replica() for _ in range(3))]:
        echo.kill_replica(replica)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(complete, echo.client, "base", PROMPT)
        wait_for(lambda: echo.http.get("/health").status_code == 503)
        echo.add_replica()
    assert reply.result().choices[0].token_ids == PROMPT[:8]
    assert echo.metrics()["loramux_failovers_total",] == 4


def test_health_fails_as_soon_as_an_idle_replica_dies(echo):
    complete(echo.client, "base", PROMPT)
    echo.kill_replica(echo.replicas["replica0"])
    wait_for(lambda: [each["state"] for each in echo.status()["replicas"]] == ["lost"])
    assert echo.http.get("/health").status_code == 503


def test_a_router_restart_loses_no_stream_no_queued_request_and_no_leased_version(zoo, tmp_path):
    entry = zoo["rank_3"]
    prompt, settings = entry.prompts[0], {"max_sequences": 1, "allowed_sources": [str(zoo.folder)]}
    with (
        Server(entry.base, tmp_path, garbage_age_s=3, **settings) as server,
        ThreadPoolExecutor() as pool,
    ):
        for name, source in (("kept", zoo.matching("llama")[0]), ("gone", entry)):
            server.http.post("/v1/adapters", json={"name": name, "source": str(source.adapter)})
        server.allow_steps(2)
        client = server.client_for("none", strict=False)
        stream = Stream(client, "gone", prompt.token_ids, 8).read(2)
        queued = [pool.submit(answers_like, client, "gone", entry) for _ in range(3)]
        wait_for(lambda: server.status()["num_queued"] == 2)
        server.http.delete("/v1/adapters/gone").raise_for_status()

        server.kill_router()
        server.allow_steps(3)
        stream.read(5)  # with no router at all
        (decoy := tmp_path / "versions" / ("0" * 32)).mkdir()  # gone after the first collection
        server.start_router()
        wait_for(lambda: not decoy.exists())
        assert (tmp_path / "versions" / next(iter(stream.versions))).exists()
        assert (server.status()["num_requests"], server.status()["num_queued"]) == (4, 2)

        server.allow_steps()
        assert stream.read().token_ids == prompt.reference.token_ids
        assert all(each.result() for each in queued)
        assert answers_like(client, "kept", zoo.matching("llama")[0])
        server.wait_until_idle()


def test_a_second_server_on_the_state_dir_is_refused_before_it_changes_a_name(
    echo, zoo, monkeypatch
):
    monkeypatch.setattr(store_lock, "PATIENCE_S", 0)
    settings = echo.settings.model_copy(update={"adapters": {"sql": str(zoo["rank_3"].adapter)}})
    second = Router(settings, NameIndex(open_store(settings, echo.description)))
    with pytest.raises(SettingsError, match="in use by another server"):
        echo.run(second.start())
    echo.kill_router()
    echo.start_router()
    assert echo.status()["num_adapters"] == 0


def test_a_draining_replica_finishes_its_streams_and_takes_no_more(echo):
    old = echo.replicas["replica0"]
    echo.allow_steps(1)
    stream = Stream(echo.client, "base", PROMPT, 10).read(1)
    old.reporter.drain()
    wait_for(lambda: echo.status()["replicas"][0]["state"] == "draining")
    new = echo.add_replica()
    for _ in range(3):
        complete(echo.client, "base", PROMPT, n=3)
    assert (len(old.engine.requests), len(new.engine.requests)) == (1, 9)
    assert not old.reporting.done()
    echo.allow_steps()
    assert stream.read().token_ids == PROMPT[:10]
    wait_for(old.reporting.done)
    assert old.reporting.exception() is None


def test_a_draining_server_finishes_its_streams_and_refuses_others(echo):
    echo.allow_steps(1)
    stream = Stream(echo.client, "base", PROMPT, 10).read(1)
    draining = echo.start(echo.router.drain())
    wait_for(lambda: echo.http.get("/health").status_code == 503)
    assert echo.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
    assert not draining.done()
    echo.allow_steps()
    assert stream.read().token_ids == PROMPT[:10]
    draining.result(60)


def test_a_dead_ingress_gives_up_its_grants(echo, monkeypatch):
    echo.allow_steps(1)
    stream = Stream(echo.client, "base", PROMPT, 10).read(1)
    assert echo.status()["num_requests"] == 1
    for method in ("exchange", "has_answers"):
        monkeypatch.setattr(echo.router, method, lambda *_: asyncio.Event().wait())
    monkeypatch.setattr(sessions, "SILENCE_LIMIT_S", 0.5)
    wait_for(lambda: echo.status()["num_requests"] == 0)
    stream.close()


def test_a_full_queue_is_a_429_and_a_missed_deadline_a_503(zoo, tmp_path):
    settings = {"max_sequences": 1, "max_queued_requests": 4}
    with Server(zoo.base("llama"), tmp_path, EchoEngine, **settings) as server:
        server.allow_steps(0)
        late = server.http.post("/v1/completions", json={"prompt": "a", "deadline_s": 0.05})
        assert (late.status_code, late.json()["error"]["code"]) == (503, "deadline_exceeded")
        with ThreadPoolExecutor() as pool:
            large = pool.submit(complete, server.client, "base", PROMPT, n=8)
            wait_for(lambda: server.status()["num_queued"] == 6)
            full = server.http.post("/v1/completions", json={"prompt": "a", "n": 8})
            server.allow_steps()
        assert (full.status_code, full.headers["retry-after"]) == (429, "1")
        assert len(large.result().choices) == 8
        server.wait_until_idle()


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
    ],
)
def test_a_deadline_holds_while_the_router_is_away(echo, route, body):
    echo.kill_router()
    late = echo.http.post(route, json=body | {"deadline_s": 0.05}, timeout=20)
    assert (late.status_code, late.json()["error"]["code"]) == (503, "deadline_exceeded")
    echo.start_router()
    assert complete(echo.client, "base", PROMPT).choices[0].token_ids == PROMPT[:8]
    echo.wait_until_idle()


def test_requests_do_not_wait_for_ever_on_a_router_that_fails_every_call(echo, monkeypatch):
    monkeypatch.setattr(router_client, "MAX_OUTAGE_S", 0.5)
    complete(echo.client, "base", PROMPT)
    echo.kill_router()
    assert echo.http.post("/v1/completions", json={"prompt": "a"}, timeout=20).status_code == 503


def test_an_ingress_left_over_from_another_model_refuses_at_once(echo, monkeypatch):
    async def refuse(*_):
        raise ModelChangedError("another model")

    monkeypatch.setattr(echo.router, "exchange", refuse)
    response = echo.http.post("/v1/completions", json={"prompt": "a"})
    assert (response.status_code, response.json()["error"]["message"]) == (503, "another model")
