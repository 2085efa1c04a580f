"""`/v1/responses`, through the official client, which checks every object and event."""

import json

import openai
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
from tests.api.scripted import FAILURE, ScriptedEngine, last_prompt, last_request, saying
from tests.api.test_chat import HELLO, chat

TOOLS = [{"type": "function", **ORDER}]
ASK = {"model": "qwen3", "instructions": "Be brief.", "input": "Two, please", "tools": TOOLS}
both_ways = pytest.mark.parametrize("stream", [False, True])


def respond(client, stream, **options):
    """The response. Of a stream, each item must also be what its deltas join to."""
    if not stream:
        return client.responses.create(**options)
    with client.responses.stream(**options) as events:
        events = list(events)
    assert [each.sequence_number for each in events] == list(range(len(events)))
    for done in (each for each in events if each.type == "response.output_item.done"):
        deltas = [each for each in events if each.type.endswith(".delta")]
        joined = "".join(each.delta for each in deltas if each.item_id == done.item.id)
        assert joined == text_of(done.item)
    return events[-1].response


def text_of(item):
    return item.arguments if item.type == "function_call" else item.content[0].text


@both_ways
def test_a_tool_loop_has_the_prompts_of_chat_completions(scripted, stream):
    first = respond(saying(scripted, THINKS_AND_CALLS), stream, **ASK)
    assert [(item.type, text_of(item)) for item in first.output] == [
        ("reasoning", "Why?"),
        ("message", "Sure."),
        *[("function_call", ARGUMENTS)] * 2,
    ]
    usage, prompt = first.usage, last_prompt(scripted)
    assert (first.status, usage.input_tokens) == ("completed", count_tokens(scripted, prompt))
    assert usage.output_tokens == count_tokens(scripted, THINKS_AND_CALLS) + 1
    assert usage.output_tokens_details.reasoning_tokens == count_tokens(scripted, THOUGHT)
    assert prompt == prompt_of_chat(scripted, HISTORY[:2])

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": result["content"]}
        for call, result in zip(first.output[2:], HISTORY[3:], strict=True)
    ]
    history = [HISTORY[1], *first.output, *results]
    second = respond(saying(scripted, "One came."), stream, **ASK | {"input": history})
    assert second.output_text == "One came."
    assert "Why?" in last_prompt(scripted) == prompt_of_chat(scripted)


@both_ways
def test_integers_beyond_64_bits_are_echoed_whole(scripted, stream):
    parameters = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 2**70}}}
    tool = {"type": "function", "name": "count", "parameters": parameters, "strict": False}
    response = respond(saying(scripted, "Hi"), stream, **ASK | {"tools": [tool]})
    assert (response.output_text, response.tools[0].parameters) == ("Hi", parameters)


@both_ways
def test_a_broken_call_is_text_and_no_call(scripted, stream):
    response = respond(saying(scripted, BROKEN_CALL), stream, **ASK)
    assert {item.type for item in response.output} == {"message"}
    assert (response.output_text, response.status) == (BROKEN_CALL, "completed")


@both_ways
def test_a_reply_that_is_cut_off_is_incomplete(scripted, stream):
    text = CALL[: CALL.index("é")]
    limit = count_tokens(scripted, text)
    response = respond(saying(scripted, CALL), stream, **ASK, max_output_tokens=limit)
    assert [(item.type, item.status) for item in response.output] == [("message", "incomplete")]
    assert (response.output_text, response.status) == (text, "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_summary_repeats_the_reasoning_and_may_come_back_alone(scripted):
    client = saying(scripted, THOUGHT)
    *events, last = client.responses.create(**ASK, reasoning={"summary": "auto"}, stream=True)
    deltas = [each.delta for each in events if each.type == "response.reasoning_summary_text.delta"]
    (item,) = last.response.output
    assert "".join(deltas) == item.summary[0].text == item.content[0].text == "Why?"
    client.responses.create(**ASK | {"input": [*HELLO, item.to_dict() | {"content": None}]})
    assert "Why?" in last_prompt(scripted)


def test_an_error_in_a_stream_raises_in_the_client(scripted):
    ScriptedEngine.scripts = [[50, FAILURE]]
    with pytest.raises(openai.APIError, match="It broke"):
        respond(scripted.client, True, **ASK)


def test_a_real_engine_gives_the_text_of_chat_completions(server):
    expected = chat(server.client, "rank_3", extra={"ignore_eos": False})
    limit = expected.usage.completion_tokens
    options = {"model": "rank_3", "input": HELLO, "temperature": 0, "max_output_tokens": limit}
    response = server.client.responses.create(**options)
    assert response.output_text == expected.choices[0].message.content
    assert response.adapter_version == expected.adapter_version


def test_a_real_engine_holds_to_a_format_and_to_a_forced_call(server):
    class Verdict(pydantic.BaseModel):
        ok: bool

    parsed = server.client.responses.parse(
        model="base", input="Well?", text_format=Verdict, temperature=0
    )
    assert isinstance(parsed.output_parsed, Verdict)
    choice = {"type": "function", "name": "order"}
    response = server.client.responses.create(
        input="", tools=TOOLS, tool_choice=choice, temperature=0
    )
    (call,) = response.output
    assert json.loads(call.arguments).keys() == {"size", "ok"}


def test_effort_strictness_and_allowed_tools_have_the_effect_of_chat_completions(scripted):
    client = saying(scripted, "")
    client.responses.create(**ASK, reasoning={"effort": "none", "summary": "auto"})
    assert last_request(scripted).grammar is None
    assert last_prompt(scripted) == prompt_of_chat(scripted, HISTORY[:2], reasoning_effort="none")

    tools = [TOOLS[0] | {"strict": True}, {"type": "function", "name": "wait"}]
    allowed = [{"type": "function", "name": "order"}]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": allowed}
    client.responses.create(**ASK | {"tools": tools}, tool_choice=choice)
    grammar = last_request(scripted).grammar
    assert "size" in grammar and "wait" not in grammar and "wait" in last_prompt(scripted)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id: this server stores no"),
        ({"conversation": "conv_1"}, "conversation: this server stores no"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"type": "reasoning"}], "instructions": None}, "no text"),
        ({"input": []}, "at least 1"),
        ({"tools": [{"type": "web_search"}]}, "only function tools"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs is not supported"),
    ],
)
def test_what_is_lacking_is_refused_by_name(scripted, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        scripted.client.responses.create(**ASK | options)
