"""Speculation through a server: predictions, usage, default heads, failover."""

import pytest

from tests.api.server import Server, wait_for
from tests.zoo import load_base
from tests.zoo.medusa import save_heads

ASK = dict(model="base", prompt=list(range(20, 30)), max_tokens=30, seed=3, temperature=1, n=2)


@pytest.fixture(scope="module")
def fast(zoo, tmp_path_factory):
    root = tmp_path_factory.mktemp("speculation")
    save_heads(root / "heads", load_base(zoo.base("llama")))
    settings = dict(speculation="always", medusa=root / "heads")
    with Server(zoo.base("llama"), root / "state", **settings) as server:
        wait_for(lambda: server.http.get("/v1/adapters/default-heads").json()["resident"])
        wait_for(lambda: server.status()["replicas"][0]["adapters"]["pool"])
        yield server


def complete(server, **fields):
    reply = server.http.post("/v1/completions", json=ASK | fields | {"return_token_ids": True})
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_default_heads_and_earlier_answers_draft_and_usage_says_so(fast, server):
    expected, first, second = complete(server), complete(fast), complete(fast)
    assert expected["choices"] == first["choices"] == second["choices"]
    assert "completion_tokens_details" not in expected["usage"]
    first, second = (each["usage"]["completion_tokens_details"] for each in (first, second))
    assert first["rejected_prediction_tokens"] > 100 > first["accepted_prediction_tokens"] * 10
    assert second["accepted_prediction_tokens"] > 30
    metric = "loramux_engine_accepted_draft_tokens_total", "replica0"
    total = first["accepted_prediction_tokens"] + second["accepted_prediction_tokens"]
    wait_for(lambda: fast.metrics()[metric] == total)


def test_a_prediction_in_openais_form_is_accepted_as_it_comes_true(fast):
    schema = {
        "type": "json_schema",
        "json_schema": {"schema": {"const": "one two three four five"}},
    }
    ask = dict(model="base", messages=[{"role": "user", "content": "Hi"}], response_format=schema)
    parts = [{"type": "text", "text": '"one two '}, {"type": "text", "text": 'three four five"'}]
    reply = fast.client.chat.completions.create(
        **ask, prediction={"type": "content", "content": parts}
    )
    assert reply.choices[0].message.content == '"one two three four five"'
    details = reply.usage.completion_tokens_details
    assert details.accepted_prediction_tokens > reply.usage.completion_tokens / 2
    refused = fast.http.post("/v1/chat/completions", json=ask | {"prediction": {"type": "file"}})
    assert refused.status_code == 400 and "prediction" in refused.json()["error"]["message"]
