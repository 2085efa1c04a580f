"""`/v1/messages`, through Anthropic's own client, which checks every object and event."""

import json

import anthropic
import pydantic
import pytest

from tests.api.dialects import (
    ARGUMENTS,
    BROKEN_CALL,
    CALL,
    HISTORY,
    ORDER,
    THINKS_AND_CALLS,
    THOUGHT,
    count_tokens,
    prompt_of_chat,
)
from tests.api.echo_engine import EchoEngine
from tests.api.scripted import ABORT, FAILURE, ScriptedEngine, last_prompt, last_request, saying
from tests.api.server import Server, read_events
from tests.api.test_chat import HELLO, chat

TOOL = {"name": "order", "description": "Orders one", "input_schema": ORDER["parameters"]}
PROMPT = {"model": "qwen3", "system": "Be brief.", "messages": HISTORY[1:2], "tools": [TOOL]}
ASK = PROMPT | {"max_tokens": 999}
both_ways = pytest.mark.parametrize("stream", [False, True])


def messages_of(server, key="none"):
    options = {"max_retries": 0, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=server.url, api_key=key, **options).messages


@pytest.fixture(scope="module")
def messages(scripted):
    return messages_of(scripted)


def ask(messages, stream, /, **options):
    if not stream:
        return messages.create(**options)
    with messages.stream(**options) as events:
        return events.get_final_message()


@both_ways
def test_a_tool_loop_has_the_prompts_of_chat_completions(scripted, messages, stream):
    saying(scripted, THINKS_AND_CALLS)
    first = ask(messages, stream, **ASK)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Why?", "Sure.", "tool_use")
    assert [(each.name, each.input) for each in calls] == [("order", json.loads(ARGUMENTS))] * 2
    usage, prompt = first.usage, last_prompt(scripted)
    assert usage.input_tokens == messages.count_tokens(**PROMPT).input_tokens
    assert usage.input_tokens == count_tokens(scripted, prompt)
    assert usage.output_tokens == count_tokens(scripted, THINKS_AND_CALLS) + 1
    assert usage.output_tokens_details.thinking_tokens == count_tokens(scripted, THOUGHT)
    assert prompt == prompt_of_chat(scripted, HISTORY[:2])

    done = [{"type": "text", "text": "Done", "cache_control": {"type": "ephemeral"}}]
    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": done},
        {
            "type": "tool_result",
            "tool_use_id": calls[1].id,
            "content": "sold out",
            "is_error": True,
        },
    ]
    history = [HISTORY[1], first.to_param(), {"role": "user", "content": results}]
    saying(scripted, "One came.")
    second = ask(messages, stream, **ASK | {"messages": history})
    assert (second.content[0].text, second.stop_reason) == ("One came.", "end_turn")
    assert "Why?" in last_prompt(scripted) == prompt_of_chat(scripted)


@both_ways
@pytest.mark.parametrize(
    ("script", "text", "reason"),
    [(BROKEN_CALL, BROKEN_CALL, "end_turn"), (CALL, CALL[: CALL.index("é")], "max_tokens")],
    ids=["broken", "cut off"],
)
def test_a_bad_call_is_text_and_no_call(scripted, messages, stream, script, text, reason):
    saying(scripted, script)
    limit = count_tokens(scripted, text) + (reason == "end_turn")
    message = ask(messages, stream, **PROMPT, max_tokens=limit)
    assert ([block.text for block in message.content], message.stop_reason) == ([text], reason)


@pytest.mark.parametrize("flag", ["strict", "eager_input_streaming"])
def test_the_arguments_of_some_tools_are_sent_before_their_call_is_whole(scripted, flag):
    saying(scripted, CALL[: CALL.index("é")])
    body = ASK | {"tools": [TOOL | {flag: True}], "stream": True}
    events = read_events(scripted.http.post("/v1/messages", json=body))
    assert "".join(each.get("delta", {}).get("partial_json", "") for each in events) == '{"size": "'


@both_ways
def test_the_stop_sequence_that_was_met_is_named(scripted, messages, stream):
    saying(scripted, "One, two; three")
    message = ask(messages, stream, **ASK, stop_sequences=["three", "o;"])
    assert message.content[0].text == "One, tw"
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "o;")


def test_an_assistants_last_text_is_continued(scripted, messages):
    saying(scripted, "")
    begun = [*HELLO, {"role": "assistant", "content": "It is"}]
    messages.create(**ASK | {"messages": begun})
    assert last_prompt(scripted).endswith("It is")


@pytest.mark.parametrize("kind", ["disabled", "adaptive"])
def test_thinking_sets_the_templates_switch(scripted, messages, kind):
    saying(scripted, "")
    messages.create(**ASK, thinking={"type": kind})
    assert last_prompt(scripted).endswith("</think>\n\n") == (kind == "disabled")


def test_an_error_in_a_stream_raises_in_the_client(messages):
    ScriptedEngine.scripts = [[50, FAILURE]]
    with pytest.raises(anthropic.APIStatusError, match="It broke"):
        ask(messages, True, **ASK)


def test_a_real_engine_gives_the_text_of_chat_completions_and_counts_cached_tokens(server):
    long = [{"role": "user", "content": "Tell me of the tides. " * 3}]
    expected = server.client.chat.completions.create(
        model="rank_3", messages=long, max_tokens=8, temperature=0
    )
    options = {"model": "rank_3", "messages": long, "extra_body": {"temperature": 0}}
    message = messages_of(server).create(**options, max_tokens=8)
    assert message.content[0].text == expected.choices[0].message.content
    cached = message.usage.cache_read_input_tokens
    assert cached > 0 and message.usage.input_tokens + cached == expected.usage.prompt_tokens


def test_a_real_engine_holds_to_a_format_and_to_a_forced_call(server):
    class Verdict(pydantic.BaseModel):
        ok: bool

    options = {"model": "base", "messages": HELLO, "extra_body": {"temperature": 0}}
    messages = messages_of(server)
    parsed = messages.parse(**options, max_tokens=4096, output_format=Verdict)
    assert isinstance(parsed.parsed_output, Verdict)
    choice = {"type": "tool", "name": "order"}
    (call,) = messages.create(**options, max_tokens=4096, tools=[TOOL], tool_choice=choice).content
    assert call.input.keys() == {"size", "ok"}


def test_the_key_the_context_and_errors_are_anthropics(zoo, tmp_path):
    tenants = {"acme": {"keys": ["acme-key-0123456789"]}}
    with Server(zoo.base("llama"), tmp_path, EchoEngine, tenants=tenants) as server:

        def create(key="acme-key-0123456789", model="base", length=1):
            asked = [{"role": "user", "content": "~" * length}]
            return messages_of(server, key).create(model=model, messages=asked, max_tokens=999)

        message = create(length=400)
        assert message.stop_reason == "model_context_window_exceeded"
        assert message.usage.input_tokens + message.usage.output_tokens == 512
        assert last_request(server).tenant == "acme"
        for options, kind, words in [
            ({"key": "other"}, "authentication_error", "not known"),
            ({"model": "other"}, "not_found_error", "other"),
            ({"length": 600}, "invalid_request_error", "prompt is too long"),
        ]:
            with pytest.raises(anthropic.APIStatusError, match=words) as caught:
                create(**options)
            assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
                "error",
                kind,
            )


def test_a_user_is_on_the_same_side_of_a_split_in_every_dialect(scripted, messages):
    sides = [{"adapter": name, "weight": 1} for name in ("hermes", "qwen3")]
    assert scripted.http.post("/v1/adapters", json={"name": "ab", "split": sides}).is_success
    client, users = saying(scripted, ""), "abcdefgh"
    expected = [chat(client, "ab", user=user).model for user in users]
    assert set(expected) == {"hermes", "qwen3"}
    for user, side in zip(users, expected, strict=True):
        assert client.responses.create(model="ab", input="Hi", user=user).model == side
        assert messages.create(**ASK | {"model": "ab"}, metadata={"user_id": user}).model == side


def test_an_aborted_reply_passes_for_a_whole_one_in_no_dialect(scripted, messages):
    client = saying(scripted, CALL)
    ScriptedEngine.scripts[0].append(ABORT)
    assert messages.create(**ASK).stop_reason == "pause_turn"
    assert client.responses.create(model="qwen3", input="Hi").status == "incomplete"
    body = {"model": "qwen3", "messages": HELLO, "tools": [{"type": "function", "function": ORDER}]}
    (choice,) = scripted.http.post("/v1/chat/completions", json=body).json()["choices"]
    assert choice["finish_reason"] == "abort"


def saying_as_user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (saying_as_user({"type": "image"}), "'image'"),
        (
            saying_as_user(
                {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image"}]}
            ),
            "'image'",
        ),
        (saying_as_user({"type": "tool_use", "id": "1", "name": "order"}), "of the assistant"),
        (saying_as_user(), "no text"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_2025"),
        ({"tool_choice": {"type": "tool", "name": "other"}}, "not among"),
        ({"extra_body": {"thread": {"type": "create"}}}, "stores no threads"),
        ({"container": "one"}, "container"),
    ],
)
def test_what_is_lacking_is_refused_by_name(messages, options, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause):
        messages.create(**{"model": "qwen3", "messages": HELLO, "max_tokens": 9} | options)
