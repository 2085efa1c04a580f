"""A prompt is what transformers makes of the messages, in whatever way a client sends them."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionMessage
from transformers import AutoTokenizer

from loramux import RequestError
from tests.api.echo_engine import EchoEngine
from tests.api.server import Server
from tests.text.templates import NOT_FOR_PARTS, TEMPLATES

TEXT = st.lists(st.sampled_from(["a", "It is", " ", "\n", "é🙂", "<&'\">"]), max_size=3).map(
    "".join
)
PARTS = st.lists(TEXT.map(lambda text: {"type": "text", "text": text}), min_size=1, max_size=2)
ARGUMENTS = st.sampled_from([{}, {"z": "é", "a": [1.5, None]}])


def fields(required, optional):
    """An object whose fields come in any order."""
    drawn = st.fixed_dictionaries(required, optional=optional)
    return drawn.flatmap(lambda each: st.permutations(list(each.items()))).map(dict)


CALL = fields(
    {"function": fields({"name": st.just("f"), "arguments": ARGUMENTS}, {})},
    {"id": st.just("call_1"), "type": st.just("function")},
)
FUNCTION = fields(
    {"name": st.just("f")},
    {"description": TEXT, "parameters": st.just({"type": "object", "required": [], "title": "é"})},
)
TOOLS = st.lists(fields({"type": st.just("function"), "function": FUNCTION}, {}), max_size=2)


def conversations(content):
    reply = {
        "content": content | st.none(),
        "tool_calls": st.lists(CALL, min_size=1, max_size=2) | st.none(),
        "refusal": st.none(),
        "annotations": st.just([]),
        "reasoning": TEXT,
        "reasoning_content": TEXT | st.none(),
    }
    spoken = {"role": st.sampled_from(["system", "user", "assistant"]), "content": content}
    last = fields(spoken, {"name": TEXT | st.none()})
    result = fields({"role": st.just("tool"), "content": content, "tool_call_id": TEXT}, {})
    earlier = st.lists(last | result | fields({"role": st.just("assistant")}, reply), max_size=3)
    return st.builds(lambda messages, message: [*messages, message], earlier, last)


OPTIONS = st.sampled_from(
    [
        {},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
        {"continue_final_message": True, "add_generation_prompt": False},
        {"chat_template_kwargs": {"enable_thinking": False, "bos_token": "<s>"}},
    ]
)


@pytest.fixture(scope="module")
def echo(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    for name, template in (TEMPLATES | NOT_FOR_PARTS).items():
        adapter = shutil.copytree(zoo["rank_3"].adapter, folder / "adapters" / name)
        (adapter / "chat_template.jinja").write_text(template)
    dirs = [folder / "adapters"]
    with Server(zoo.base("llama"), folder / "state", EchoEngine, adapter_dirs=dirs) as server:
        server.theirs = AutoTokenizer.from_pretrained(zoo.base("llama"))
        yield server


def as_openai_sends(messages):
    """A call's arguments travel as JSON text, where transformers takes the object."""
    sent = json.loads(json.dumps(messages))
    for call in (call for message in sent for call in message.get("tool_calls") or []):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return sent


def render(server, **body):
    response = server.http.post("/tokenize", json=body)
    return server.theirs.decode(response.json()["tokens"]) if response.is_success else None


@pytest.mark.parametrize("name", TEMPLATES)
@settings(derandomize=True, deadline=None, max_examples=60)
@given(data=st.data(), tools=TOOLS, options=OPTIONS)
def test_any_conversation_gives_transformers_prompt(echo, name, data, tools, options):
    messages = data.draw(conversations(TEXT | PARTS if name == "reads_parts" else TEXT))
    continued = options.get("continue_final_message", False)
    try:
        expected = echo.theirs.apply_chat_template(
            messages,
            tools=tools or None,
            chat_template=TEMPLATES[name],
            tokenize=False,
            continue_final_message=continued,
            add_generation_prompt=options.get("add_generation_prompt", not continued),
            **options.get("chat_template_kwargs", {}),
        )
    except ValueError:  # the template leaves out the message that is to be continued
        expected = None
    sent = as_openai_sends(messages)
    assert render(echo, model=name, messages=sent, tools=tools, **options) == expected


@pytest.mark.parametrize("name", NOT_FOR_PARTS)
def test_parts_are_joined_for_a_template_that_cannot_read_them(echo, name):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "system", "content": parts[:1]}, {"role": "user", "content": parts}]
    assert render(echo, model=name, messages=messages) == "[a][a\nb]"
    assert render(echo, model=name, messages=messages, continue_final_message=True) == "[a][a\nb"


def test_a_template_that_needs_content_gets_an_empty_one(echo):
    messages = [{"role": "assistant", "content": None}, {"role": "user", "content": "a"}]
    assert render(echo, model="fails", messages=messages) == "[][a]"


def test_python_callers_may_pass_back_a_clients_message_object(echo):
    messages = [{"role": "user", "content": "a"}, ChatCompletionMessage(role="assistant")]
    expected = echo.theirs.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert echo.tokenizer.encode_chat(messages) == expected


@pytest.mark.parametrize("kind", ["image", "image_url", "input_audio"])
def test_python_callers_are_told_that_only_text_is_read(echo, kind):
    parts = [{"type": "text", "text": "What is this?"}, {"type": kind, kind: "cat"}]
    with pytest.raises(RequestError, match=f"not '{kind}'"):
        echo.tokenizer.encode_chat([{"role": "user", "content": parts}])


def test_the_last_message_can_be_continued_from_the_templates_variables(echo):
    messages, wish = [{"role": "assistant", "content": "It is"}], {"continue_final_message": True}
    assert render(echo, messages=messages, chat_template_kwargs=wish).endswith("It is")


@pytest.mark.parametrize("fields", [{"contnet": "Hello"}, {"parts": [{"text": "Hello"}]}])
def test_a_users_text_under_another_name_is_not_dropped_in_silence(echo, fields):
    body = {"model": "trims", "messages": [{"role": "user", **fields}]}
    error = echo.http.post("/v1/chat/completions", json=body).json()["error"]
    assert f"{next(iter(fields))!r} of a message without `content`" in error["message"]


def test_a_template_may_read_such_a_field(echo):
    messages = [{"role": "user", "thinking": "Hello"}]
    assert "Hello" in render(echo, model="prints_calls", messages=messages)
