"""No tenant learns of another. The routes come from the schema, so a new one is asked too."""

import re

import pytest

from loramux.api.routes import trainers
from loramux.engine.engine import Engine

RUN_THE_MODEL = 13
"""At least so many routes, to show that the bodies made here get that far."""


def list_calls(shop, name, text="hi", version=None):
    """Each route, with `name` wherever an adapter or a tenant can be named."""
    fields = dict.fromkeys(("model", "name", "lora_name", "lora_path"), name)
    fields |= dict.fromkeys(("prompt", "input", "inputs", "query", "queries"), text)
    fields |= dict.fromkeys(("tokens", "token_ids"), tuple(text.encode()))
    fields |= dict.fromkeys(("max_tokens", "max_output_tokens"), 1)
    fields |= {"documents": [text], "split": [{"adapter": name}], "version": version}
    fields |= {"parameters": {"adapter_id": name, "max_new_tokens": 1}}
    fields |= {"sampling_params": {"max_tokens": 1}}
    chat = {"messages": [{"role": "user", "content": text}]}
    for path, methods in shop.http.get("/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            content = operation.get("requestBody", {}).get("content", {})
            known = content.get("application/json", {}).get("schema", {}).get("properties", {})
            given = fields if known.keys() & {"input", "prompt"} else fields | chat
            body = {field: given[field] for field in known if field in given}
            yield f"{method} {re.sub('{.*?}', name, path)}", body or None


def read(reply):
    """All but what differs between any two replies."""
    headers = {k: v for k, v in reply.headers.items() if k not in ("date", "content-length")}
    return reply.status_code, headers, re.sub(r'"stalled_s":[\d.]+', "", reply.text)


def test_every_route_answers_the_same_before_and_after_another_tenant_comes(shop):
    nosy = shop.new_tenant("nosy", tokens_per_minute=1000)
    version = shop.add(nosy, "hidden", 1, dry_run="true")
    shop.add("root", "common", 2)
    names = ["hidden", "its-split", f"hidden@{version[:7]}", f"common@{version}"]
    calls = [call for name in names for call in list_calls(shop, name, version=version)]
    calls += [(f"GET /v1/usage?group_by={groups}", None) for groups in ("", "day", "adapter")]
    before = [(route, read(shop.call(nosy, route, body))) for route, body in calls]

    key = shop.new_tenant("hidden", tokens_per_minute=1000)
    assert shop.add(key, "hidden", 1) == version == shop.add(key, "common", 1)
    shop.split(key, "its-split", {"hidden": 1}).raise_for_status()
    for name in names:
        shop.ask(key, name).raise_for_status()
    assert [(route, read(shop.call(nosy, route, body))) for route, body in calls] == before

    for route, (status, _, text) in before[: len(calls) // len(names)]:
        assert status != 400 or "'hidden'" in text, f"{route} stopped at its body: {text}"
    assert len(calls) > 50 * len(names)


@pytest.mark.slow
def test_no_route_finds_a_prefix_that_another_tenant_left(open_shop):
    def count_cached(key, route, body):
        shop.call(key, route, body)
        return [row["cached_tokens"] for row in shop.get(key, "GET /v1/usage")["data"]]

    with open_shop(start_engine=Engine.start) as shop:
        found = {}
        for number, (route, body) in enumerate(list_calls(shop, "base", "the sea, " * 8)):
            first, second = (shop.new_tenant(f"{each}-{number}") for each in ("first", "second"))
            if count_cached(first, route, body):
                found[route] = [count_cached(second, route, body)[0] for _ in range(2)]
    assert len(found) >= RUN_THE_MODEL
    for route, (from_another, from_itself) in found.items():
        assert from_another == 0 < from_itself, route


def test_no_route_tells_a_tenant_of_another(shop):
    def answers(tenant, key_id):
        routes = [f"{method} /v1/tenants/{tenant}" for method in ("GET", "PUT", "DELETE")]
        routes += [f"POST /v1/tenants/{tenant}/keys", f"DELETE /v1/tenants/{tenant}/keys/{key_id}"]
        routes += ["GET /v1/tenants"]
        for path, methods in shop.http.get("/openapi.json").json()["paths"].items():
            for method, operation in methods.items():
                if "tenant" in [each["name"] for each in operation.get("parameters", [])]:
                    routes += [f"{method} {path.format(name='x', model='x')}?tenant={tenant}"]
        assert len(routes) >= 16
        replies = [shop.call("bob", route, {}) for route in routes]
        assert {reply.status_code for reply in replies} == {403}
        return [reply.text for reply in replies]

    key = shop.new_tenant("secret")
    shop.add(key, "x", 1)
    (made,) = shop.get("root", "GET /v1/tenants/secret")["keys"]
    assert answers("secret", made["id"]) == answers("absent", "key-0") == answers("bob", "key-0")
    assert shop.ask(key, "x").is_success


def test_only_an_admin_pauses_the_server_or_is_told_of_its_set_up(shop):
    changes = [
        f"POST /{each}" for each in ("pause", "resume", "sleep", "wake_up", "reset_prefix_cache")
    ]
    unlisted = [f"POST {e.path}" for e in trainers.routes.routes if not e.include_in_schema]
    questions = [f"GET /{each}" for each in ("is_paused", "is_sleeping", "server_info", "version")]
    for route in (*changes, *unlisted, *questions):
        assert shop.call("bob", route, {}).status_code == 403
