"""Admin routes obey what they are sent or refuse it, and reach every stored adapter."""

import httpx
import pytest

from tests.api.checks import answers_like
from tests.api.server import Server
from tests.api.test_store_damage import ask, upload

ADD = {"name": "new", "source": "rank_1"}
LOAD, UNLOAD = {"lora_name": "new", "lora_path": "rank_1"}, {"lora_name": "twice"}
CALLS = [
    ("POST", "/v1/adapters", ADD),
    ("GET", "/v1/adapters", {}),
    ("GET", "/v1/adapters/twice", {}),
    ("POST", "/v1/adapters/twice/rollback", {}),
    ("DELETE", "/v1/adapters/twice", {}),
    *(("POST", f"{prefix}/load_lora_adapter", LOAD) for prefix in ("", "/v1")),
    *(("POST", f"{prefix}/unload_lora_adapter", UNLOAD) for prefix in ("", "/v1")),
]


@pytest.fixture(scope="module")
def twice(shared_server, zoo):
    """A name with a previous version."""
    upload(shared_server, "twice", zoo["rank_1"])
    yield upload(shared_server, "twice", zoo["rank_3"])
    shared_server.http.delete("/v1/adapters/twice")


def assert_refused_and_unchanged(server, twice, reply, word):
    assert reply.status_code == 400 and word in reply.text
    assert server.http.get("/v1/adapters/twice").json()["version"] == twice["version"]
    assert server.http.get("/v1/adapters/new").status_code == 404


@pytest.mark.parametrize(("method", "path", "body"), CALLS)
def test_an_unknown_parameter_or_field_is_refused(server, twice, method, path, body):
    for query in ({"dry_run": "true"}, {"tenant": "acme"}):
        reply = server.http.request(method, path, params=query, json=body)
        assert_refused_and_unchanged(server, twice, reply, *query)
    reply = server.http.request(method, path, json=body | {"to": twice["previous_version"]})
    assert_refused_and_unchanged(server, twice, reply, "'to'")


def test_what_is_given_twice_is_refused(server, twice, zoo):
    files = [("files", (path.name, path.read_bytes())) for path in zoo["rank_1"].adapter.iterdir()]
    fields = {"name": "new", "dry_run": ["true", "false"]}
    reply = server.http.post("/v1/adapters", data=fields, files=files)
    assert_refused_and_unchanged(server, twice, reply, "given twice")
    assert "given twice" in server.http.get("/v1/adapters?limit=1&limit=2").text


@pytest.mark.parametrize("content", [b"", b"{}", b"null", b'{"version": null}'])
def test_an_empty_body_is_no_body(server, twice, content):
    for version in (twice["previous_version"], twice["version"]):
        reply = server.http.post("/v1/adapters/twice/rollback", content=content)
        assert reply.json()["version"] == version


def test_a_version_may_be_given_as_a_listing_prints_it(server, twice, zoo):
    assert answers_like(server.client, f"twice@{twice['version'][:12]}", zoo["rank_3"])
    assert answers_like(server.client, f"twice@{twice['previous_version'][:12]}", zoo["rank_1"])
    for digits in ("", twice["version"][:2]):
        refusal = ask(server, f"twice@{digits}")
        assert refusal.status_code == 404 and "too short" in refusal.text


def test_a_new_name_of_only_spaces_is_refused(server):
    refusal = server.http.post("/v1/adapters", json=ADD | {"name": "  "})
    assert refusal.status_code == 400 and "only spaces" in refusal.text


@pytest.mark.parametrize("later", [{}, {"acme": {"keys": ["acme-key"], "admin": True}}])
def test_an_admin_is_told_of_a_former_tenants_adapters_and_deletes_them(
    zoo, tmp_path, caplog, later
):
    others = {"ops": {"keys": ["ops-key"], "admin": True}, "bob": {"keys": ["bob-key"]}}
    settings = {"adapters": {"sql": zoo["rank_1"].adapter}}
    tenants = others | {"acme": {"keys": ["acme-key"]}}
    with Server(zoo.base("llama"), tmp_path, tenants=tenants, **settings) as server:
        upload(server, "sql", zoo["rank_3"], headers={"authorization": "Bearer acme-key"})
    assert "acme" not in caplog.text

    with Server(zoo.base("llama"), tmp_path, tenants=others | later, **settings) as server:

        def call(key, method, path):
            headers = {"authorization": f"Bearer {key}"}
            return httpx.request(method, f"{server.url}/v1/adapters{path}", headers=headers)

        assert "'acme'" in caplog.text and "--tenant" in caplog.text
        assert call("bob-key", "GET", "?tenant=acme").status_code == 403
        assert call("bob-key", "DELETE", "/sql?tenant=acme").status_code == 403
        (row,) = call("ops-key", "GET", "?tenant=acme").json()["data"]
        assert (row["name"], row["shared"]) == ("sql", False)
        assert call("ops-key", "DELETE", "/sql?tenant=acme").is_success
        assert call("ops-key", "DELETE", "/sql?tenant=acme").is_client_error
        assert (
            call("ops-key", "GET", "/sql").json()["shared"] and server.status()["num_adapters"] == 1
        )
