"""The fields that clients of OpenAI, vLLM, SGLang and LoRAX send, and what each one does."""

import json
import time

import openai
import pytest

from loramux.router.fair_queue import FairQueue
from tests.adapters.test_sources import hub  # noqa: F401 - a fixture
from tests.api.checks import complete
from tests.api.echo_engine import EchoEngine
from tests.api.server import Server
from tests.api.test_chat import HELLO, SCHEMA, chat, tokenize, upload

PROMPT = [5, 6, 7, 8]


def test_fields_that_cannot_change_the_answer_are_taken(server):
    plain = chat(server.client)
    prediction = {"type": "content", "content": "Hello"}
    extra = {"request_id": "mine-1", "add_special_tokens": False}
    reply = chat(server.client, verbosity="low", prediction=prediction, extra=extra)
    assert (reply.choices, reply.id) == (plain.choices, "chatcmpl-mine-1")


def test_verbosity_reaches_a_template_that_reads_it(server, zoo, tmp_path):
    upload(server, zoo, tmp_path, "terse", {"chat_template.jinja": "{{ verbosity }}"})
    tokens = chat(server.client, "terse", verbosity="low").prompt_token_ids
    assert server.tokenizer.decode(tokens) == "low"


def test_a_chat_can_have_the_tokenizers_special_tokens_added(server, zoo, tmp_path):
    saved = json.loads((zoo.base("llama") / "tokenizer.json").read_text())
    saved["post_processor"] = {"type": "BertProcessing", "cls": ["a", 1], "sep": ["b", 0]}
    upload(server, zoo, tmp_path, "adds", {"tokenizer.json": json.dumps(saved)})
    expected = [1, *tokenize(server, model="adds", messages=HELLO), 0]
    assert tokenize(server, model="adds", messages=HELLO, add_special_tokens=True) == expected
    assert (
        chat(server.client, "adds", extra={"add_special_tokens": True}).prompt_token_ids == expected
    )


def test_a_refusal_and_the_older_function_messages_reach_the_prompt(server):
    function = {"name": "wait", "arguments": '{"a": 1}'}
    older = [
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"role": "assistant", "content": None, "refusal": "Never."},
        {"role": "assistant", "content": None, "function_call": function},
        {"role": "function", "name": "wait", "content": "Done."},
    ]
    newer = [
        {"role": "assistant", "content": "No."},
        {"role": "assistant", "content": "Never."},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "Done."},
    ]
    assert tokenize(server, messages=HELLO + older) == tokenize(server, messages=HELLO + newer)


@pytest.mark.parametrize("stream", [False, True])
def test_functions_are_answered_with_a_function_call(server, stream):
    options = {"functions": [{"name": "f", "parameters": SCHEMA}], "function_call": {"name": "f"}}
    reply = chat(server.client, max_tokens=99, stream=stream, **options)
    choices = [each.choices[0] for each in (reply if stream else [reply])]
    messages = [each.delta if stream else each.message for each in choices]
    calls = [each.function_call for each in messages if each.function_call]
    assert (calls[0].name, choices[-1].finish_reason) == ("f", "function_call")
    assert json.loads("".join(each.arguments for each in calls)).keys() == {"size", "ok"}
    assert not any(each.tool_calls for each in messages)


def test_each_chunk_can_have_the_usage_so_far_and_the_first_has_the_prompt(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = chat(server.client, stream=True, stream_options=options)
    count = 0
    for chunk in chunks:
        count += len(chunk.choices[0].token_ids)
        assert chunk.usage.completion_tokens == count
    assert last.usage == chunks[-1].usage
    prompts = [each.prompt_token_ids for each in chunks if hasattr(each, "prompt_token_ids")]
    assert prompts == [tokenize(server, messages=HELLO)]


def test_tokens_can_be_spelled_as_ids(server):
    extra = {"return_tokens_as_token_ids": True}
    (choice,) = complete(server.client, "base", PROMPT, logprobs=1, extra=extra).choices
    names = [f"token_id:{each}" for each in choice.token_ids]
    assert choice.logprobs.tokens == names == [min(each) for each in choice.logprobs.top_logprobs]
    (choice,) = chat(server.client, logprobs=True, extra=extra).choices
    names = [f"token_id:{each}" for each in choice.token_ids]
    assert [each.token for each in choice.logprobs.content] == names


def test_a_truncated_prompt_keeps_its_end(server):
    def choice(prompt, count, **options):
        extra = {"truncate_prompt_tokens": count}
        return complete(server.client, "base", prompt, extra=extra, **options).choices[0]

    assert choice(PROMPT, 2) == choice(PROMPT[2:], None)
    assert choice(PROMPT * 200, -1).prompt_token_ids == (PROMPT * 200)[-(512 - 8) :]
    assert choice("x y z", 1, echo=True, max_tokens=0).text == "z"
    reply = chat(server.client, extra={"truncate_prompt_tokens": 3})
    assert reply.prompt_token_ids == tokenize(server, messages=HELLO)[-3:]


@pytest.mark.parametrize(
    ("prompt", "max_tokens"), [(PROMPT, 509), (PROMPT * 200, 1), ("a" * 10**5, 1)], ids=range(3)
)
def test_too_long_a_request_has_openais_code_and_wording(server, prompt, max_tokens):
    with pytest.raises(
        openai.BadRequestError, match="maximum context length is 512 tokens"
    ) as caught:
        complete(server.client, "base", prompt, max_tokens)
    assert caught.value.code == "context_length_exceeded"


def test_a_priority_reaches_the_routers_queue(server, monkeypatch):
    seen, add = [], FairQueue.add
    monkeypatch.setattr(
        FairQueue, "add", lambda self, it: seen.append(it.priority) or add(self, it)
    )
    chat(server.client, extra={"priority": -3})
    assert seen == [-3]


def test_sglangs_and_loraxs_ways_to_name_a_model(server):
    version = chat(server.client, "rank_3").adapter_version
    reply = chat(server.client, "base", extra={"lora_path": "rank_3"})
    assert version and (reply.system_fingerprint, reply.model) == (version, "rank_3")
    assert chat(server.client, "").choices == chat(server.client, "base").choices
    with pytest.raises(openai.BadRequestError, match="different adapters"):
        chat(server.client, "other", extra={"lora_path": "rank_3"})


def test_loraxs_schema_is_enforced(server):
    reply = chat(server.client, response_format={"type": "json_object", "schema": {"const": 7}})
    assert reply.choices[0].message.content == "7"


def test_a_hub_id_is_loaded_if_it_is_an_allowed_source(hub, zoo, tmp_path):  # noqa: F811
    started_at = int(time.time())
    with Server(zoo.base("llama"), tmp_path, EchoEngine, allowed_sources=["hf://acme"]) as server:
        with pytest.raises(openai.NotFoundError, match="does not exist"):
            chat(server.client, "other/sql")
        assert not hub.requests
        with pytest.raises(openai.NotFoundError, match="no such repository"):
            chat(server.client, "acme/missing")
        assert chat(server.client, "acme/sql").adapter_version
        base, adapter = server.client.models.list()
        assert server.client.models.retrieve("acme/sql") == adapter
    assert (base.root, adapter.root, adapter.max_model_len) == ("llama", "acme/sql", 512)
    assert started_at <= base.created <= adapter.created <= time.time()


def test_a_folders_model_has_a_date_and_shows_no_path(server):
    assert server.client.models.retrieve("rank_3").root == "rank_3"
    assert all(each.created > 0 for each in server.client.models.list())
