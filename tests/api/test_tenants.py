import asyncio
import re

import pytest

from loramux.api.config_keys import ConfigKeys, digest_key
from loramux.api.keys import Keys
from loramux.config import Settings
from loramux.errors import SettingsError
from loramux.gateway.state import open_store
from tests.api.checks import Stream, answers_like, complete
from tests.api.echo_engine import EchoEngine
from tests.api.server import Server, wait_for

PROMPT = list(range(100, 140))


def bearer(tenant):
    return {"authorization": f"Bearer {tenant}-key"}


@pytest.fixture(scope="module")
def shop(zoo, tmp_path_factory):
    """Alice has uploaded `secret`, and an admin has shared `common`."""
    state_dir = tmp_path_factory.mktemp("state")
    file_bytes = sum(path.stat().st_size for path in zoo["rank_3"].adapter.iterdir())
    tenants = {
        "root": {"admin": True},
        "alice": {},
        "bob": {},
        "careful": {"max_concurrent_requests": 1, "max_adapter_bytes": file_bytes},
        "thrifty": {"tokens_per_minute": 60},
    }
    tenants = {name: {"keys": [f"{name}-key"], **limits} for name, limits in tenants.items()}
    settings = {"tenants": tenants, "allowed_sources": [str(zoo.folder)]}
    with Server(zoo.base("llama"), state_dir, **settings) as server:
        server.secret = upload(server, "alice", "secret", zoo["rank_3"]).json()["version"]
        upload(server, "root", "common", zoo.matching("llama")[0]).raise_for_status()
        yield server


def upload(server, tenant, name, entry, **fields):
    files = [("files", (path.name, path.read_bytes())) for path in entry.adapter.iterdir()]
    data = {"name": name, **fields}
    return server.http.post("/v1/adapters", data=data, files=files, headers=bearer(tenant))


def attempts(name, version, path):
    """Every way in which a route can refer to an adapter."""
    messages = [{"role": "user", "content": "hi"}]
    for model in (name, f"base:{name}", f"{name}@{version}", f"common@{version}", version):
        yield "POST", "/v1/completions", {"model": model, "prompt": "hi"}
        yield "POST", "/v1/chat/completions", {"model": model, "messages": messages}
        yield "POST", "/tokenize", {"model": model, "prompt": "hi"}
        yield "POST", "/detokenize", {"model": model, "tokens": [5]}
        yield "POST", "/v1/adapters", {"name": "copy", "compose": [{"adapter": model}]}
        yield "POST", "/v1/adapters", {"name": "copy", "split": [{"adapter": model}]}
        yield "GET", f"/v1/models/{model}", None
        yield "GET", f"/v1/exports/{model}", None
        for route in ("/", "/generate", "/generate_stream"):
            yield "POST", route, {"inputs": "hi", "parameters": {"adapter_id": model}}
    yield "GET", f"/v1/adapters/{name}", None
    yield "DELETE", f"/v1/adapters/{name}", None
    yield "POST", f"/v1/adapters/{name}/rollback", None
    yield "POST", f"/v1/adapters/{name}/rollback", {"version": version}
    yield "POST", "/v1/adapters", {"name": "copy", "source": path}
    for prefix in ("", "/v1"):
        yield "POST", f"{prefix}/load_lora_adapter", {"lora_name": "copy", "lora_path": path}
        yield "POST", f"{prefix}/unload_lora_adapter", {"lora_name": name}


def test_anothers_adapter_is_exactly_like_one_that_does_not_exist(shop, zoo):
    def answers(name, version):
        path = f"{shop.settings.state_dir}/versions/{version}"
        for method, route, body in attempts(name, version, path):
            response = shop.http.request(method, route, json=body, headers=bearer("bob"))
            assert response.is_client_error, route
            yield response.status_code, response.text.replace(name, "N").replace(version, "V")

    assert list(answers("secret", shop.secret)) == list(answers("absent", "0" * 32))
    for route in ("/v1/models", "/v1/adapters"):
        assert "secret" not in shop.http.get(route, headers=bearer("bob")).text
        assert "secret" in shop.http.get(route, headers=bearer("alice")).text
    for route in ("/metrics", "/v1/status"):
        assert shop.http.get(route, headers=bearer("bob")).status_code == 403
        assert "secret" not in shop.http.get(route, headers=bearer("root")).raise_for_status().text
    assert answers_like(shop.client_for("alice-key"), "secret", zoo["rank_3"])


def test_uploading_the_same_files_does_not_show_that_another_uses_them(shop, zoo):
    complete(shop.client_for("alice-key"), "secret", [5])
    wait_for(lambda: shop.router._fleet.residency(shop.secret))
    same = upload(shop, "bob", "same", zoo["rank_3"]).json()
    shop.http.delete("/v1/adapters/same", headers=bearer("bob")).raise_for_status()
    assert (same["version"], same["resident"]) == (shop.secret, None)


@pytest.mark.parametrize("headers", [{}, bearer("nobody"), {"authorization": "Basic alice-key"}])
def test_every_route_but_health_needs_a_key(shop, headers):
    paths = shop.http.get("/openapi.json").json()["paths"]
    assert len(paths) > 15
    for path, methods in paths.items():
        for method in methods:
            response = shop.http.request(method, re.sub("{.*?}", "secret", path), headers=headers)
            assert response.status_code == (200 if path == "/health" else 401), path
            assert "-key" not in response.text


def test_the_same_name_is_a_different_adapter_for_each_tenant(shop, zoo):
    own, shared = zoo["rank_3"], zoo.matching("llama")[0]
    assert shop.http.delete("/v1/adapters/common", headers=bearer("bob")).status_code == 403
    assert shop.http.post("/v1/adapters/common/rollback", headers=bearer("bob")).status_code == 403
    assert upload(shop, "bob", "pin", own, pinned=True).status_code == 403
    assert upload(shop, "bob", "common", own).json()["shared"] is False
    assert answers_like(shop.client_for("bob-key"), "common", own)
    assert answers_like(shop.client_for("alice-key"), "common", shared)
    shop.http.delete("/v1/adapters/common", headers=bearer("bob")).raise_for_status()
    assert answers_like(shop.client_for("bob-key"), "common", shared)


def test_a_tenant_that_only_the_ingress_knows_in_a_redeploy_is_no_admin(zoo, tmp_path):
    root = {"root": {"keys": ["root-key"], "admin": True}}
    tenants = root | {"alice": {"keys": ["alice-key"]}}
    with Server(zoo.base("llama"), tmp_path, EchoEngine, tenants=tenants) as server:
        upload(server, "root", "common", zoo["rank_3"]).raise_for_status()
        server.kill_router()
        server.settings = Settings.parse(server.settings.model_dump() | {"tenants": root})
        server.start_router()
        assert upload(server, "alice", "secret", zoo["rank_3"]).status_code == 503
        assert server.http.delete("/v1/adapters/common", headers=bearer("alice")).status_code == 503
        shared = server.http.get("/v1/adapters", headers=bearer("root")).json()["data"]
        assert [each["name"] for each in shared] == ["common"]


def test_the_servers_allowed_sources_are_for_admins(shop, zoo):
    body = {"name": "by-path", "source": str(zoo["rank_3"].adapter), "dry_run": True}
    statuses = [
        shop.http.post("/v1/adapters", json=body, headers=bearer(tenant)).status_code
        for tenant in ("root", "bob")
    ]
    assert statuses == [200, 403]


def test_tenants_do_not_share_cached_prefixes(shop):
    replies = [
        complete(shop.client_for(f"{t}-key"), "common", PROMPT) for t in ("alice", "bob", "bob")
    ]
    assert [each.usage.prompt_tokens_details.cached_tokens for each in replies] == [0, 0, 32]


def test_each_limit_refuses_and_then_lets_go(shop, zoo):
    def ask(tenant):
        return shop.http.post("/v1/completions", json={"prompt": PROMPT}, headers=bearer(tenant))

    shop.allow_steps(1)
    running = Stream(shop.client_for("careful-key", strict=False), "base", PROMPT, 8).read(1)
    refused = ask("careful")
    shop.allow_steps()
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    running.read()
    assert ask("careful").is_success

    complete(shop.client_for("thrifty-key"), "base", PROMPT, 360)  # 400 tokens, at one a second
    refused = ask("thrifty")
    assert refused.status_code == 429 and 200 < int(refused.headers["retry-after"]) <= 340

    assert upload(shop, "careful", "one", zoo["rank_3"]).is_success
    assert upload(shop, "careful", "two", zoo.matching("llama")[0]).status_code == 413
    assert upload(shop, "careful", "one", zoo["rank_3"]).is_success


def test_an_upload_past_the_quota_does_not_stay_on_the_disk(zoo, tmp_path):
    tenants = {"alice": {"keys": ["alice-key"], "max_adapter_bytes": 1}}
    (decoy := tmp_path / "versions" / ("0" * 32)).mkdir(parents=True)
    with Server(zoo.base("llama"), tmp_path, EchoEngine, 0.3, tenants=tenants) as server:
        wait_for(lambda: not decoy.exists())  # the next full sweep is an hour away
        assert upload(server, "alice", "large", zoo["rank_3"]).status_code == 413
        wait_for(lambda: not any(decoy.parent.iterdir()), 20)


def test_keys_come_from_the_environment_and_from_files(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_KEYS", "one, two")
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfthree\r\n\r\n")
    tenants = {
        "a": {"keys_env": "SOME_KEYS"},
        "b": {"keys_file": tmp_path / "keys", "keys": ["k4"]},
    }
    settings = Settings.parse({"tenants": tenants})
    found = [ConfigKeys(settings).tenants[digest_key(key)] for key in ("two", "three", "k4")]
    assert found == ["a", "b", "b"]
    assert "k4" not in repr(settings)


@pytest.mark.parametrize(
    ("tenants", "cause"),
    [
        ({"a": {}}, "no key"),
        ({"a": {"keys": [" "]}}, "no key"),
        ({"a": {"keys": ["x"]}, "b": {"keys": ["x"]}}, "share a key"),
        ({"a": {"keys_env": "LORAMUX_UNSET"}}, "LORAMUX_UNSET"),
        ({"default": {"keys": ["x"]}}, "admin"),
    ],
)
def test_a_mistake_in_the_tenants_stops_start_up(tenants, cause):
    with pytest.raises(SettingsError, match=cause):
        ConfigKeys(Settings.parse({"tenants": tenants}))


def test_the_store_may_not_lie_where_tenants_can_load_from(shop, tmp_path):
    settings = {"tenants": {"a": {}}, "adapter_dirs": [tmp_path], "state_dir": tmp_path / "state"}
    with pytest.raises(SettingsError, match="state_dir lies under"):
        open_store(Settings.parse(settings), shop.description)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://localhost:1", "host": "localhost:1"}, 200),
        ({"sec-fetch-site": "same-origin"}, 200),
        ({"host": "192.0.2.7:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "rebound.example:8000"}, 403),
        ({"host": "localhost.rebound.example"}, 403),
        ({"host": "[::1"}, 403),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"origin": "http://rebound.example", "host": "rebound.example"}, 403),
    ],
)
def test_an_open_server_refuses_other_sites(server, headers, status):
    for route in ("/v1/adapters", "/v1/status"):
        assert server.http.get(route, headers=headers).status_code == status
    assert server.http.get("/health", headers=headers).status_code == 200


@pytest.mark.parametrize(
    "settings", [{"allow_open_access": True}, {"tenants": {"a": {"keys": ["k"]}}}]
)
def test_a_server_that_is_meant_to_be_reached_answers_at_any_name(settings):
    headers = {"host": "loramux.example", "authorization": "Bearer k"}
    keys = Keys(Settings.parse(settings), roster=None)
    assert asyncio.run(keys.identify(headers)).tenant in ("default", "a")
