"""Requests drawn from the server's own OpenAPI document, valid and not."""

from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings

from loramux.api.body import Body
from tests.api.checks import answers_like
from tests.api.server import Server

GENERATING = {
    "/v1/completions": {"model": "sql", "prompt": "a"},
    "/v1/chat/completions": {"model": "sql", "messages": [{"role": "user", "content": "a"}]},
    "/generate": {"inputs": "a"},
}
"""Few draws name a real model and a prompt that fits, so each is also sent with these."""
COSTLY = {
    *("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
    *("/generate", "/generate_stream", "/", "/v1/score", "/v1/rerank", "/v2/rerank"),
}
"""Left to the slow run: test_fuzz.py draws their bodies too, or another path has their route."""


def test_the_document_resolves_every_reference(server):
    response = server.http.get("/openapi.json")
    references = {part.split('"')[0] for part in response.text.split("#/components/schemas/")[1:]}
    assert "Message" in references
    assert references <= response.json()["components"]["schemas"].keys()


def test_no_two_parts_of_bodies_share_a_name_in_the_document():
    def descendants(kind):
        return {kind}.union(*map(descendants, kind.__subclasses__()))

    names = Counter(kind.__name__ for kind in descendants(Body))
    assert names["ResponsesBody"] == max(names.values()) == 1


@pytest.mark.parametrize(
    ("num_examples", "left_out"), [(8, COSTLY), pytest.param(200, set(), marks=pytest.mark.slow)]
)
@pytest.mark.timeout(1800)
def test_no_drawn_request_fails_the_server_or_spoils_an_answer(
    zoo, tmp_path, num_examples, left_out
):
    entry, answered = zoo["rank_3"], set()
    options = {"adapters": {"sql": entry.adapter}, "max_model_len": 48}

    def send(case):
        response = case.call(timeout=120)
        # By its message, since errors in Anthropic's form have no code.
        is_late = response.status_code == 503 and "the deadline" in response.text
        assert response.status_code < 500 or is_late, response.text
        if response.status_code == 200:
            answered.add(case.operation.path)

    def try_operation(operation, mode):
        must_answer = operation.path in GENERATING and mode == schemathesis.GenerationMode.POSITIVE

        @settings(
            max_examples=max(num_examples, 24 * must_answer),
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode))
        def run(case):
            if operation.path == "/v1/profile" and mode == schemathesis.GenerationMode.POSITIVE:
                case.body = {**case.body, "seconds": 0.01}  # an idle replica waits all that time
            send(case)
            if must_answer:
                case.body = case.body | GENERATING[operation.path]
                send(case)

        run()

    with Server(entry.base, tmp_path, **options) as server:
        schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
        for operation in (result.ok() for result in schema.get_all_operations()):
            if operation.path in left_out:
                continue
            try_operation(operation, schemathesis.GenerationMode.POSITIVE)
            if operation.body or operation.query:
                try_operation(operation, schemathesis.GenerationMode.NEGATIVE)
        assert answered >= GENERATING.keys() - left_out
        server.wait_until_idle()
        prompt = entry.prompts[1]
        assert len(prompt.token_ids) < 40 and answers_like(server.client, "sql", entry)
