import re
import socket

import openai
import orjson
import pytest
import torch

from loramux.gateway import limits
from tests.api.checks import LOGPROB_TOLERANCE, Stream, check_zoo, complete
from tests.api.scripted import ABORT, ScriptedEngine
from tests.api.server import read_events, wait_for
from tests.zoo import load_peft_model

PROMPT = [5, 6, 7, 8, 9]


@pytest.fixture
def lenient(server):
    """The client's types lack two nulls that OpenAI itself sends on this route: an unfinished
    chunk's finish_reason, and the first echoed token's logprob."""
    return server.client_for("none", strict=False)


def test_every_llama_case_gives_pefts_answer(server, zoo):
    check_zoo(server.client, zoo)


def test_every_bad_adapter_is_refused_with_its_cause(server, zoo):
    bad = [entry for entry in zoo if entry.case.refusal and entry.case.base == "llama"]
    assert len(bad) > 10
    for entry in bad:
        body = {"name": "bad", "source": str(entry.adapter)}
        added = server.http.post("/v1/adapters", json=body)
        assert added.status_code == 400, entry.name
        assert re.search(entry.case.refusal, added.json()["error"]["message"], re.I), entry.name
        with pytest.raises((openai.BadRequestError, openai.NotFoundError), match=entry.name):
            complete(server.client, entry.name, PROMPT)


def test_a_stream_adds_up_to_the_whole_answer(server, lenient):
    options = {"temperature": 1.0, "seed": 3}
    whole = complete(server.client, "rank_3", "héllo", 60, **options).choices[0]
    streamed = Stream(lenient, "rank_3", "héllo", 60, **options).read()
    assert (streamed.text, streamed.token_ids) == (whole.text, whole.token_ids)
    assert whole.text == server.tokenizer.vocabulary.backend.decode(whole.token_ids)


def test_usage_comes_last_and_only_if_asked(server):
    body = {"prompt": PROMPT, "max_tokens": 3, "n": 2, "ignore_eos": True, "stream": True}
    plain = server.http.post("/v1/completions", json=body)
    assert plain.text.endswith("data: [DONE]\n\n") and "usage" not in plain.text
    body["stream_options"] = {"include_usage": True}
    *chunks, last = read_events(server.http.post("/v1/completions", json=body))
    assert last["choices"] == [] and all(chunk["usage"] is None for chunk in chunks)
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (5, 6)
    ends = [c["choices"][0]["index"] for c in chunks if c["choices"][0]["finish_reason"]]
    assert sorted(ends) == [0, 1]


def test_streams_and_echoes_fit_the_clients_types_but_for_those_two_nulls(server):
    body = {"prompt": PROMPT, "max_tokens": 30, "ignore_eos": True, "echo": True, "logprobs": 2}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage = read_events(server.http.post("/v1/completions", json=body))
    scores = chunks[0]["choices"][0]["logprobs"]
    assert scores["token_logprobs"].pop(0) is scores["top_logprobs"].pop(0) is None
    for chunk in chunks[:-1]:
        assert chunk["choices"][0]["finish_reason"] is None
        chunk["choices"][0]["finish_reason"] = "length"
    for chunk in [*chunks, usage]:
        openai.types.Completion.model_validate(chunk, strict=True)


def test_choices_are_ordered_by_prompt_and_then_by_sample(server):
    options = {"temperature": 1.0, "seed": 11}
    both = complete(server.client, "rank_3", [PROMPT, [20, 21]], n=2, **options)
    second = complete(server.client, "rank_3", [20, 21], n=2, **options)
    tokens = [choice.token_ids for choice in both.choices]
    assert [choice.index for choice in both.choices] == [0, 1, 2, 3]
    assert tokens[2:] == [choice.token_ids for choice in second.choices]
    assert len(set(map(tuple, tokens))) == 4


def test_a_prompt_repeated_in_a_batch_is_sampled_afresh_each_time(server):
    reply = complete(server.client, "base", [PROMPT] * 4, 24, temperature=2.0)
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 4


def test_a_stop_string_ends_the_text_and_frees_the_request(server):
    full = complete(server.client, "base", PROMPT, 40).choices[0].text
    stop = re.findall(r"[ -~]", full[5:])[0]
    cut = complete(server.client, "base", PROMPT, 500, stop=[stop]).choices[0]
    assert (cut.text, cut.finish_reason) == (full[: full.index(stop)], "stop")
    kept = complete(
        server.client, "base", PROMPT, 500, {"include_stop_str_in_output": True}, stop=stop
    )
    assert kept.choices[0].text == cut.text + stop


def test_echo_scores_the_prompt_as_peft_does(server, lenient, zoo):
    entry, prompt = zoo["rank_3"], zoo["rank_3"].prompts[1].token_ids
    with torch.no_grad():
        logits = load_peft_model(entry.base, entry.adapter)(torch.tensor([prompt])).logits[0]
    expected = logits.log_softmax(-1)[range(len(prompt) - 1), prompt[1:]].tolist()
    for max_tokens in (0, 1):
        choice = complete(lenient, "rank_3", prompt, max_tokens, echo=True, logprobs=1).choices[0]
        scores = choice.logprobs
        assert choice.text.startswith(server.tokenizer.decode(prompt))
        assert len(scores.tokens) == len(scores.top_logprobs) == len(prompt) + max_tokens
        assert scores.token_logprobs[0] is None
        close = pytest.approx(expected, abs=LOGPROB_TOLERANCE)
        assert scores.token_logprobs[1 : len(prompt)] == close

    listed = complete(lenient, "rank_3", prompt, 1, {"prompt_logprobs": 0}).choices[0]
    pairs = zip(listed.prompt_logprobs[1:], prompt[1:], strict=True)
    assert [entry[str(token)]["logprob"] for entry, token in pairs] == close


def test_text_offsets_count_characters(lenient):
    scores = complete(lenient, "base", "aé!", 0, echo=True, logprobs=0).choices[0].logprobs
    assert scores.tokens == ["a", "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert scores.text_offset == [0, 1, 2, 2]


def test_cached_tokens_are_reported_and_salts_keep_them_apart(server):
    def cached(salt):
        reply = complete(server.client, "rank_3", list(range(100, 150)), 1, {"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 48, 0]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_disconnect_frees_the_request(server, stream, steps):
    server.allow_steps(steps)
    body = orjson.dumps({"prompt": PROMPT, "max_tokens": 400, "ignore_eos": True, "stream": stream})
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n"
        head += f"content-length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        state = "num_running" if steps else "num_waiting"
        wait_for(lambda: server.status()["replicas"][0][state] == 1)
    server.wait_until_idle()  # with the engine still held, only an abort can bring this about


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"model": "nobody"}, 404, "'nobody' does not exist"),
        ({"model": "../bases/llama"}, 404, "does not exist"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": [1, "a"]}, 400, "prompt: must be text"),
        ({"prompt": [300]}, 400, "300"),
        ({"prompt": [-1]}, 400, "-1"),
        ({"prompt": [2**70], "model": "rank_3"}, 400, str(2**70)),
        ({"prompt": [1] * 600}, 400, "600 in the messages"),
        ({"prompt": "x" * 100_000}, 400, "100000 characters"),
        ({"prompt": ["a"] * 100, "n": 100}, 400, str(limits.MAX_SEQUENCES)),
        ({"max_tokens": 600}, 400, "context length"),
        ({"seed": 2**64}, 400, "seed"),
        ({"temperature": -1}, 400, "temperature"),
        ({"n": 0}, 400, "n:"),
        ({"logit_bias": {"x": 1}}, 400, "logit_bias"),
        ({"logit_bias": {"300": 1}}, 400, "300"),
        ({"min_tokens": 9, "response_format": {"type": "json_object"}}, 400, "min_tokens"),
        ({"best_of": 3}, 400, "best_of"),
        ({"suffix": "end"}, 400, "suffix"),
        ({"temprature": 1}, 400, "did you mean 'temperature'"),
        ({"use_beam_search": True}, 400, "use_beam_search"),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_names_its_cause(server, change, status, cause, stream):
    body = {"prompt": PROMPT, "stream": stream, **change}
    response = server.http.post("/v1/completions", json=body)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 100_000], ids=len
)
def test_a_body_that_is_no_json_object_is_a_400(server, content):
    assert server.http.post("/v1/completions", content=content).status_code == 400


def test_a_body_past_the_limit_is_a_413_even_if_its_length_is_not_declared(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 1000)
    for content in (b" " * 1001, iter([b" " * 600] * 2)):
        assert server.http.post("/v1/completions", content=content).status_code == 413


def test_an_echo_that_is_aborted_before_its_prompt_is_scored_has_null_logprobs(scripted):
    ScriptedEngine.scripts = [[ABORT]]
    body = {"prompt": [5, 6], "echo": True, "logprobs": 0}
    (choice,) = scripted.http.post("/v1/completions", json=body).json()["choices"]
    assert (choice["finish_reason"], choice["logprobs"]["token_logprobs"]) == ("abort", [None] * 2)
