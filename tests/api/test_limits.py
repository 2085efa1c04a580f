"""Each limit lets its own value through, and refuses one more before an engine hears of it."""

import json
import socket

import pytest

from loramux.gateway import limits
from loramux.sampling import MAX_LOGPROBS, MAX_STOP_LENGTH, MAX_STOP_STRINGS
from loramux.text.grammar import MAX_SCHEMA_BYTES
from tests.api.checks import answers_like, complete
from tests.api.echo_engine import EchoEngine
from tests.api.server import Server, wait_for

HELLO = {"role": "user", "content": ""}


@pytest.fixture(scope="module")
def echo(zoo, tmp_path_factory):
    with Server(zoo.base("llama"), tmp_path_factory.mktemp("state"), EchoEngine) as server:
        yield server


def completion(**fields):
    return "/v1/completions", {"prompt": [5], "max_tokens": 1, **fields}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def tools(count, **parameters):
    functions = [{"name": f"f{index}", "parameters": parameters} for index in range(count)]
    return [{"type": "function", "function": function} for function in functions]


LIMITS = {
    "n": (limits.MAX_N, lambda count: completion(n=count)),
    "prompts": (limits.MAX_SEQUENCES, lambda count: completion(prompt=[[5]] * count)),
    "stop": (MAX_STOP_STRINGS, lambda count: completion(stop=["a"] * count)),
    "stop length": (MAX_STOP_LENGTH, lambda count: completion(stop="a" * count)),
    "stop tokens": (limits.MAX_STOP_TOKENS, lambda count: completion(stop_token_ids=[9] * count)),
    "biases": (
        limits.MAX_BIASED_TOKENS,
        lambda count: completion(logit_bias=dict.fromkeys(range(count), 1)),
    ),
    "logprobs": (MAX_LOGPROBS, lambda count: completion(prompt_logprobs=count)),
    "values": (
        limits.MAX_BODY_VALUES,  # the rest of the body has five
        lambda count: completion(metadata={"a": "," * (count - 5)}),
    ),
    "fields": (
        limits.MAX_FIELDS,
        lambda count: ("/tokenize", {"messages": [HELLO | dict.fromkeys(range(count - 2), 1)]}),
    ),
    "messages": (limits.MAX_MESSAGES, lambda count: ("/tokenize", {"messages": [HELLO] * count})),
    "tools": (
        limits.MAX_TOOLS,
        lambda count: ("/tokenize", {"messages": [HELLO], "tools": tools(count)}),
    ),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_is_where_it_is_said_to_be(echo, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_CHARACTERS_PER_TOKEN", 10_000)  # the zoo's context is short
    limit, make = LIMITS[name]
    route, body = make(limit)
    assert echo.http.post(route, json=body).status_code == 200
    (replica,) = echo.replicas.values()
    replica.engine.requests.clear()
    refusal = echo.http.post(route, json=make(limit + 1)[1])
    assert refusal.status_code in (400, 413) and str(limit) in refusal.json()["error"]["message"]
    assert not replica.engine.requests


def test_json_may_nest_200_deep(echo):
    def status(depth):
        route, body = completion(metadata={"a": nested(depth - 2)})
        return echo.http.post(route, json=body).status_code

    assert (status(200), status(202)) == (200, 400)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        completion(model="x" * 10**6),
        completion(**{"x" * 10**6: 1}),
        completion(logit_bias={"x" * 10**6: 1}),
        ("/tokenize", {"messages": [{"role": "user", "content": [{"type": "x" * 10**6}]}]}),
        ("/v1/adapters", {"name": "x" * 10**6, "source": "a"}),
        ("/v1/adapters", {"name": "a", "source": "x" * 10**6}),
        ("/v1/unload_lora_adapter", {"lora_name": "x" * 10**6}),
        ("/generate", {"inputs": "a", "parameters": {"adapter_id": "x" * 10**6}}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_does_not_repeat_a_huge_value(echo, route, body):
    refusal = echo.http.post(route, json=body)
    assert refusal.is_client_error and len(refusal.content) < 1000


def test_the_schemas_of_a_forced_call_share_one_limit(echo):
    large = tools(3, description="x" * (MAX_SCHEMA_BYTES // 3))
    body = {"messages": [HELLO], "tools": large, "tool_choice": "required"}
    refusal = echo.http.post("/v1/chat/completions", json=body)
    assert refusal.status_code == 400 and str(MAX_SCHEMA_BYTES) in refusal.text


def test_an_upload_of_too_many_files_is_refused(echo):
    files = [("files", (f"{index}", b"")) for index in range(limits.MAX_UPLOADED_FILES + 1)]
    refusal = echo.http.post("/v1/adapters", data={"name": "a"}, files=files)
    assert refusal.status_code == 400 and str(limits.MAX_UPLOADED_FILES) in refusal.text


def test_a_body_declared_too_large_is_refused_before_it_is_sent(echo):
    head = f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {2**40}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", echo.http.base_url.port), 60) as connection:
        connection.sendall(head.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("fields", "cost"),
    [
        ({"n": 3, "max_tokens": 4}, 3 * (5 + 4)),
        ({"prompt": [[5, 6], [7]], "max_tokens": 4, "logprobs": 2}, 3 + 2 * 4 * 3),
        ({"max_tokens": 0, "echo": True, "logprobs": 6}, 5 * 7),
    ],
)
def test_every_sequence_and_alternative_counts_towards_the_tokens(
    server, monkeypatch, fields, cost
):
    statuses = []
    for limit in (cost, cost - 1):
        monkeypatch.setattr(limits, "MAX_TOKENS", limit)
        body = {"prompt": [5, 6, 7, 8, 9], **fields}
        statuses.append(server.http.post("/v1/completions", json=body).status_code)
    assert statuses == [200, 413]


def test_an_answer_without_max_tokens_ends_at_the_limit(server, monkeypatch):
    num_tokens = server.http.post("/tokenize", json={"messages": [HELLO]}).json()["count"]
    monkeypatch.setattr(limits, "MAX_TOKENS", 2 * (num_tokens + 7))
    body = {"messages": [HELLO], "n": 2, "ignore_eos": True}
    reply = server.http.post("/v1/chat/completions", json=body).json()
    assert reply["usage"]["completion_tokens"] == 2 * 7
    assert [choice["finish_reason"] for choice in reply["choices"]] == ["length"] * 2


def test_a_reader_that_stops_holds_no_grant_and_loses_nothing(server, zoo):
    """Its 8 MB of logprobs are more than the sockets between the two ends hold."""
    options = {"n": 16, "logprobs": 128, "temperature": 1.0, "seed": 5}
    body = {"prompt": [5], "max_tokens": 150, "ignore_eos": True, "return_token_ids": True}
    with server.http.stream("POST", "/v1/completions", json=body | options | {"stream": True}) as s:
        assert answers_like(server.client, "rank_3", zoo["rank_3"])
        wait_for(lambda: not server.status()["replicas"][0]["num_running"])
        chunks = [json.loads(part[6:]) for part in s.read().split(b"\n\n")[:-2]]
    streamed = [[] for _ in range(16)]
    for (choice,) in (chunk["choices"] for chunk in chunks):
        streamed[choice["index"]] += choice["token_ids"]
    whole = complete(server.client, "base", [5], 150, **options | {"logprobs": None})
    assert streamed == [choice.token_ids for choice in whole.choices]
