"""Pausing and sleeping through a server, with requests under way."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.server import Server, wait_for

ASK = dict(
    prompt=list(range(20, 60)), max_tokens=30, ignore_eos=True, seed=1, return_token_ids=True
)


@pytest.fixture(scope="module")
def own_server(zoo, tmp_path_factory):
    adapters = {"a": zoo.matching("llama")[0].adapter}
    with Server(zoo.base("llama"), tmp_path_factory.mktemp("state"), adapters=adapters) as server:
        server.expected = complete(server)["token_ids"]
        yield server


@pytest.fixture
def server(own_server):
    with ThreadPoolExecutor() as own_server.threads:
        yield own_server
        own_server.allow_steps()
        for route in ("/wake_up", "/resume"):
            own_server.http.post(route).raise_for_status()
    own_server.wait_until_idle()


def complete(server):
    reply = server.http.post("/v1/completions", json=ASK | {"model": "a"})
    return reply.raise_for_status().json()["choices"][0]


def start_midway(server):
    """A request that has five tokens, and gets no more until steps are allowed."""
    server.allow_steps(5)
    reply = server.threads.submit(complete, server)
    wait_for(lambda: not server.replicas["replica0"].engine.steps_left)
    return reply


def count(server, what):
    return sum(replica[what] for replica in server.status()["replicas"])


def test_keep_holds_requests_old_and_new_until_resume(server):
    old = start_midway(server)
    assert server.http.post("/pause?mode=keep&clear_cache=false").json() == {"status": "paused"}
    server.allow_steps()
    new = server.threads.submit(complete, server)
    wait_for(lambda: (count(server, "num_running"), count(server, "num_waiting")) == (1, 1))
    assert server.http.get("/is_paused").json() == {"is_paused": True}
    assert not old.done() and not new.done()
    assert server.http.post("/resume").json() == {"status": "resumed"}
    assert old.result()["token_ids"] == new.result()["token_ids"] == server.expected


def test_abort_returns_the_tokens_so_far_and_empties_the_cache(server):
    reply = start_midway(server)
    server.http.post("/pause").raise_for_status()
    choice = reply.result()
    assert (choice["finish_reason"], choice["token_ids"]) == ("abort", server.expected[:5])
    wait_for(lambda: not server.status()["replicas"][0]["pages"]["cached_prefixes"])


def test_wait_returns_once_the_old_requests_have_ended_and_starts_no_new_one(server):
    old = start_midway(server)
    pausing = server.threads.submit(server.http.post, "/pause?mode=wait")
    wait_for(lambda: server.replicas["replica0"].engine.standby.pause)
    new = server.threads.submit(complete, server)
    wait_for(lambda: count(server, "num_waiting"))
    assert not pausing.done()
    server.allow_steps()
    assert pausing.result().is_success and old.result()["token_ids"] == server.expected
    assert not new.done()


def test_a_sleeping_server_says_so_stays_healthy_and_loses_no_request(server):
    reply = start_midway(server)
    assert server.http.post("/sleep?level=2").status_code == 200
    server.allow_steps()
    server.kill_router()
    server.start_router()
    wait_for(lambda: server.status()["sleeping"])
    later = server.add_replica()
    wait_for(lambda: later.engine.standby.given_back)

    refused = server.http.post("/v1/completions", json=ASK)
    assert refused.status_code == 503 and "asleep" in refused.json()["error"]["message"]
    assert server.http.get("/health").is_success and not reply.done()
    server.http.post("/wake_up", json={"tags": ["weights"]}).raise_for_status()
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": True}
    server.http.post("/wake_up?tags=weights&tags=kv_cache").raise_for_status()
    assert reply.result()["token_ids"] == server.expected


@pytest.mark.parametrize(
    "route", ["/pause?mode=stop", "/sleep?level=3", "/wake_up?tags=x", "/sleep?x=1"]
)
def test_a_mistake_changes_nothing(server, route):
    assert server.http.post(route).status_code == 400
    assert not server.status()["paused"] and not server.status()["sleeping"]
