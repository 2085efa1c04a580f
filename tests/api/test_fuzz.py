"""Seeded nonsense, through to the real engine: never a 500, and exact answers afterwards."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from loramux.api.anthropic.messages_body import MessagesBody
from loramux.api.lorax import Parameters
from loramux.api.openai.chat_body import ChatBody
from loramux.api.openai.completions import CompletionBody
from loramux.api.openai.responses_body import ResponsesBody
from loramux.api.routes.adapters import AdapterBody
from tests.api.checks import answers_like

NUMBERS = [0, 1, 2, -1, 299, 300, 2**31, 2**63, 2**64, -(2**63), 10**30, 1e-300, 1e-40, 0.5, 1e300]
WORDS = ["", "a", "rank_3", "\x00", "é" * 300, "1", "required", "function", "text", "json_object"]
KEYS = ["type", "role", "content", "name", "function", "adapter", "messages", "self", "5", "-1"]
SCALARS = st.sampled_from([*NUMBERS, *NUMBERS, *WORDS, True, False, None, float("nan")])
VALUES = st.one_of(
    SCALARS,
    SCALARS,
    st.recursive(
        SCALARS,
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
        ),
        max_leaves=4,
    ),
)
MESSAGES = [{"role": "user", "content": "a"}]
ROUTES = {
    "/v1/completions": (CompletionBody, lambda more: {"prompt": "a", "max_tokens": 2} | more),
    "/v1/chat/completions": (ChatBody, lambda more: {"messages": MESSAGES, "max_tokens": 2} | more),
    "/v1/responses": (ResponsesBody, lambda more: {"input": "a", "max_output_tokens": 2} | more),
    "/v1/messages": (MessagesBody, lambda more: {"messages": MESSAGES, "max_tokens": 2} | more),
    "/generate": (
        Parameters,
        lambda more: {"inputs": "a", "parameters": {"max_new_tokens": 2} | more},
    ),
    "/v1/adapters": (AdapterBody, lambda more: {"name": "fuzz", "source": "rank_3"} | more),
}


def check(server, route, changes):
    slow = (None, 299, 300, *(NUMBERS[6:] if route == "/v1/messages" else ()))
    if any(name.startswith("max_") and value in slow for name, value in changes.items()):
        return  # valid, and slow
    response = server.http.post(route, content=json.dumps(ROUTES[route][1](changes)))
    if "deadline_s" not in changes:
        assert response.status_code < 500, (changes, response.text)


@pytest.mark.parametrize("route", ROUTES)
def test_random_fields(server, zoo, route):
    names = st.sampled_from(list(ROUTES[route][0].model_fields))

    @settings(
        max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.dictionaries(names, VALUES, min_size=1, max_size=2))
    def run(changes):
        check(server, route, changes)

    run()
    assert answers_like(server.client, "rank_3", zoo["rank_3"])


def test_every_extreme_number_in_every_sampling_field(server, zoo):
    fields = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "min_tokens"]
    for number in NUMBERS:
        changes = [{name: number} for name in fields]
        changes += [{"stop_token_ids": [number], "min_tokens": 1}, {"logit_bias": {number: 1}}]
        for change in changes:
            check(server, "/v1/completions", {"model": "rank_3", "temperature": 1} | change)
    assert answers_like(server.client, "rank_3", zoo["rank_3"])
