import json

import jsonschema
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.api.echo_engine import END
from tests.api.scripted import ScriptedEngine, saying
from tests.api.test_chat import HELLO, SCHEMA, chat

TOOLS = [
    {"type": "function", "function": {"name": "order", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "wait"}},
]
ORDER = '{"name": "order", "arguments": {"size": "é"}}'
WAIT = '{"name": "wait", "arguments": {}}'
BOTH = [("order", {"size": "é"}), ("wait", {})]


def read_reply(client, stream, **options):
    options = {"model": "base", "messages": HELLO, "max_tokens": 130, **options}
    if stream:
        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(stream=True, **options):
            state.handle_chunk(chunk)
        reply = state.current_completion_snapshot
    else:
        reply = client.chat.completions.create(**options)
    message = reply.choices[0].message
    calls = [call.function for call in message.tool_calls or []]
    return (
        message.content or "",
        [(call.name, json.loads(call.arguments)) for call in calls],
        reply.choices[0].finish_reason,
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("model", "text", "content", "calls"),
    [
        (
            "hermes",
            f"Sure.<tool_call>\n{ORDER}\n</tool_call>\n<tool_call>{WAIT}</tool_call>",
            "Sure.",
            BOTH,
        ),
        ("base", f"[{WAIT}]", "", BOTH[1:]),
        ("llama", '{"name": "order", "parameters": {"size": "é"}}', "", BOTH[:1]),
        ("llama", f"<|python_tag|>{ORDER}; {WAIT}", "", BOTH),
        ("mistral", f"[TOOL_CALLS] [{ORDER}, {WAIT}]", "", BOTH),
        ("mistral", '[TOOL_CALLS]order[ARGS]{"size": "é"}[TOOL_CALLS]wait[ARGS]{}', "", BOTH),
    ],
)
def test_calls_are_found_in_each_format(scripted, stream, model, text, content, calls):
    found = read_reply(saying(scripted, text), stream, model=model, tools=TOOLS)
    assert found == (content, calls, "tool_calls")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("model", "text"),
    [
        ("hermes", " a <tool and <tool_c"),
        ("hermes", 'Cut: <tool_call>{"name": "order", "argu'),
        ("hermes", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        ("llama", '{"an": "answer in JSON"}'),
        ("mistral", "[TOOL_CALLS] [3]"),
    ],
)
def test_text_that_is_no_whole_call_stays_content(scripted, stream, model, text):
    found = read_reply(saying(scripted, text), stream, model=model, tools=TOOLS)
    assert found == (text, [], "stop")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "order"}}]
)
def test_any_model_can_be_made_to_call_a_tool(server, stream, choice):
    options = {"tools": TOOLS[:1], "tool_choice": choice, "parallel_tool_calls": False}
    content, calls, reason = read_reply(server.client, stream, temperature=1, **options)
    assert (content, reason, calls[0][0], len(calls)) == ("", "tool_calls", "order", 1)
    jsonschema.validate(calls[0][1], SCHEMA)


def test_a_template_that_knows_no_tools_still_shows_them_and_earlier_calls(server):
    call = {"id": "1", "type": "function", "function": {"name": "wait", "arguments": '{"a": 1}'}}
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}]
    body = {"messages": messages, "tools": TOOLS[1:]}
    text = server.tokenizer.decode(server.http.post("/tokenize", json=body).json()["tokens"])
    assert '{"name": "wait", "parameters"' in text
    assert '[{"name": "wait", "arguments": {"a": 1}}]' in text


def test_a_call_with_cut_off_arguments_is_content_and_may_come_back_in_a_history(scripted):
    text = f"<tool_call>{ORDER}"
    client, options = saying(scripted, text), {"model": "hermes", "tools": TOOLS}
    limit = len(ScriptedEngine.scripts[0]) - 1
    assert read_reply(client, False, max_tokens=limit, **options) == (text[:-1], [], "length")

    chunks = [each.choices[0] for each in chat(client, stream=True, max_tokens=limit, **options)]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == text[:-1]
    calls = [call.function for chunk in chunks for call in chunk.delta.tool_calls or []]
    arguments = "".join(call.arguments for call in calls)
    assert (arguments, chunks[-1].finish_reason) == ('{"size": "é"', "length")

    call = {"id": "1", "type": "function", "function": {"name": "order", "arguments": arguments}}
    body = {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}]}
    tokens = scripted.http.post("/tokenize", json=body).json()["tokens"]
    assert json.dumps(arguments, ensure_ascii=False) in scripted.tokenizer.decode(tokens)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("model", "opener"), [("hermes", "<think>\n"), ("thinking", "")])
def test_reasoning_comes_apart_from_content_and_is_counted(scripted, stream, model, opener):
    thinking = f"{opener}Why é?\n</think>"
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = chat(saying(scripted, f"{thinking}\n\nSo."), model, max_tokens=99, **options)
    *chunks, last = reply if stream else [reply, reply]
    parts = [each.choices[0].delta if stream else each.choices[0].message for each in chunks]
    for name, text in {
        "reasoning_content": "Why é?",
        "reasoning": "Why é?",
        "content": "So.",
    }.items():
        assert "".join(getattr(part, name, "") for part in parts) == text
    expected = len(scripted.tokenizer.encode(thinking, add_special_tokens=False))
    assert last.usage.completion_tokens_details.reasoning_tokens == expected


def test_the_official_clients_helpers_get_their_strict_tool_under_auto(scripted):
    class Order(pydantic.BaseModel):
        size: str

    tools = [openai.pydantic_function_tool(Order, name="order")]
    completions = saying(scripted, f"<tool_call>{ORDER}</tool_call>").chat.completions
    options = {"model": "hermes", "messages": HELLO, "tools": tools}
    with completions.stream(**options) as stream:
        replies = [completions.parse(**options), stream.get_final_completion()]
    for reply in replies:
        (call,) = reply.choices[0].message.tool_calls
        assert (call.function.parsed_arguments, "é" in call.function.arguments) == (
            Order(size="é"),
            True,
        )
    (replica,) = scripted.replicas.values()
    request = replica.engine.requests[-1]
    assert "size" in request.grammar
    assert "True" not in scripted.tokenizer.decode(request.prompt_token_ids)  # the flag `strict`


def test_a_real_engine_holds_an_answer_to_a_call_or_to_the_response_format(server):
    options = {
        "tools": [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}],
        "parallel_tool_calls": False,
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 7}}},
    }
    for first, is_call in {"7": False, "[": True}.items():
        (token_id,) = server.tokenizer.encode(first, add_special_tokens=False)
        content, calls, _ = read_reply(server.client, False, logit_bias={token_id: 100}, **options)
        assert (content, len(calls)) == (("", 1) if is_call else ("7", 0))


def test_ignore_eos_runs_on_under_a_grammar_until_nothing_can_follow(server):
    def finish(ignore_eos, **options):
        extra = {"ignore_eos": ignore_eos}
        (choice,) = chat(server.client, logit_bias={END: 100}, extra=extra, **options).choices
        return choice.finish_reason, len(choice.token_ids)

    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    assert [finish(each, tools=tools, max_tokens=5) for each in (False, True)] == [
        ("stop", 1),
        ("length", 5),
    ]
    digit = {"type": "integer", "minimum": 0, "maximum": 9}
    assert finish(True, response_format={"type": "json_object", "schema": digit})[0] == "stop"


def allow(*names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools}}


def test_only_allowed_tools_are_called(server):
    options = {"tools": TOOLS, "tool_choice": allow("order"), "parallel_tool_calls": False}
    (token_id,) = server.tokenizer.encode("w", add_special_tokens=False)
    _, calls, _ = read_reply(
        server.client, False, max_tokens=None, logit_bias={token_id: 100}, **options
    )
    assert [name for name, _ in calls] == ["order"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "unknown", "tools": TOOLS}, "none of these formats"),
        ({"tool_choice": "required"}, "not among"),
        ({"tools": TOOLS, "tool_choice": allow("order", "other")}, "not among"),
    ],
)
def test_what_cannot_be_honoured_is_refused(scripted, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(scripted.client, **options)
