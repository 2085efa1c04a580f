"""A costly schema fails its own request before an engine sees it, and holds up no other."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from loramux.engine import grammar
from tests.api.echo_engine import EchoEngine
from tests.api.server import Server

HELLO = [{"role": "user", "content": "a"}]
MANY_OPTIONS = {"properties": {f"p{index}": {"type": "string"} for index in range(10_000)}}
LINKS = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(10_000)}
LONG_CHAIN = {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": LINKS | {"d10000": {}}}


def as_response_format(schema):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    return "/v1/completions", {"prompt": "a", "response_format": response_format}


def as_a_tool(schema):
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    return "/v1/chat/completions", {"messages": HELLO, "tools": [tool], "tool_choice": "required"}


def as_loraxs(schema):
    response_format = {"type": "json_object", "schema": schema}
    return "/generate", {"inputs": "a", "parameters": {"response_format": response_format}}


@pytest.fixture(scope="module")
def echo(zoo, tmp_path_factory):
    with Server(zoo.base("llama"), tmp_path_factory.mktemp("state"), EchoEngine) as server:
        server.tokenizer.templates["tool_use"] = "f{# Only the name, since tools are long. #}"
        yield server


@pytest.mark.parametrize("schema", [MANY_OPTIONS, LONG_CHAIN], ids=["slow", "deep"])
@pytest.mark.parametrize("send", [as_response_format, as_a_tool, as_loraxs])
def test_a_schema_that_is_too_slow_or_deep_to_compile_reaches_no_engine(echo, send, schema):
    (replica,) = echo.replicas.values()
    replica.engine.requests.clear()
    route, body = send(schema)
    response = echo.http.post(route, json=body)
    assert response.status_code == 400 and "too complex" in response.text
    assert not replica.engine.requests
    route, body = send({"properties": {"a": {"type": "string"}}})
    assert echo.http.post(route, json=body).is_success


def test_the_engine_steps_while_it_compiles_and_compiles_a_schema_once(server, monkeypatch):
    started, released, compiled = threading.Event(), threading.Event(), []
    compile_now = grammar.call_with_stack

    def compile_when_released(*arguments):
        started.set()
        released.wait()
        compiled.append(arguments)
        return compile_now(*arguments)

    monkeypatch.setattr(grammar, "call_with_stack", compile_when_released)
    route, body = as_response_format({"const": "once"})
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.http.post, route, json=body)
        try:
            assert started.wait(60)
            assert server.http.post(route, json={"prompt": "a"}, timeout=60).is_success
        finally:
            released.set()
    for response in (waiting.result(), server.http.post(route, json=body | {"n": 2})):
        assert {choice["text"] for choice in response.json()["choices"]} == {'"once"'}
    assert len(compiled) == 1


def test_a_long_dictated_text_comes_out_whole(server):
    text = "the sea " * 33
    route, body = as_response_format({"const": text})
    reply = server.http.post(route, json=body | {"max_tokens": 300}).json()
    assert json.loads(reply["choices"][0]["text"]) == text
