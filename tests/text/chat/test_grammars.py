"""What llguidance lets a model write, whether its markers are tokens or are spelled out."""

import enum
import functools
import json
import pathlib
import random
import uuid
from typing import Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from loramux.text import grammar
from loramux.text.chat.events import Call
from loramux.text.chat.plan import plan_chat
from loramux.text.conversation import Conversation
from tests.text.chat.samples import (
    ALL_FORMATS,
    CALLS,
    TOOLS,
    byte_vocabulary,
    read,
    real_template,
    tokenizer_with,
)
from tests.text.chat.test_templates import ASK, OLDER_MISTRAL

TEMPLATES = {
    "hermes": real_template("qwen3"),
    "qwen_xml": real_template("qwen3_coder"),
    "llama3": real_template("llama3_1"),
    "mistral": real_template("mistral_medium_3_5"),
    "mistral_list": OLDER_MISTRAL,
    "phi": real_template("phi4_mini"),
    "granite": "{{ tools }} Answer with <|tool_call|>. {{ messages }}",
    "gemma": real_template("gemma4"),
    "lfm2": real_template("lfm2_2_5"),
    "harmony": real_template("gptoss"),
    "fallback": real_template("phi3"),
}
DOCUMENT = {"type": "object", "properties": {"name": {"type": "integer"}}, "required": ["name"]}
FINAL = "<|channel|>final<|message|>"
ANALYSIS = "<|channel|>analysis<|message|>Hm {<|end|><|start|>assistant"
BAD_CALL = Call("tide", '{"port": "Oban", "days": "many"}')

every_format = pytest.mark.parametrize("name", ALL_FORMATS)
either_vocabulary = pytest.mark.parametrize("with_markers", [False, True])


@functools.cache
def indexed(with_markers):
    backend = byte_vocabulary(with_markers).backend
    return LLTokenizer(backend.to_str(), eos_token=backend.token_to_id("</s>"))


def start(held, with_markers=False):
    matcher = LLMatcher(indexed(with_markers), held.write(), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(held, text, with_markers=False):
    matcher = start(held, with_markers)
    token_ids = byte_vocabulary(with_markers).backend.encode(text).ids
    return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()


def plan(template, with_markers=False, **options):
    return plan_chat(
        Conversation(messages=[ASK], **options), tokenizer_with(template, with_markers)
    )


@every_format
@either_vocabulary
def test_calls_are_held_to_their_schemas_in_the_models_own_format(name, with_markers):
    def check(texts, **options):
        held = plan(TEMPLATES[name], with_markers, tools=TOOLS, **options).grammar
        header = FINAL if name == "harmony" else ""
        sent = {text: text if text.startswith("<|") else header + text for text in texts}
        assert {text: allows(held, sent[text], with_markers) for text in texts} == texts

    chat_format = ALL_FORMATS[name]
    both, wait, bad = map(chat_format.write_calls, (CALLS, CALLS[1:], [BAD_CALL]))
    check({both: False, wait: True}, tool_choice="required", parallel_tool_calls=False)
    if name == "harmony":  # its first call ends the reply
        both = chat_format.write_calls(CALLS[:1])
    check({both: True, bad: False, "No.": False}, tool_choice="required")
    check({both: False, wait: True, "No.": True}, allowed_tools=frozenset(["wait"]))
    check({both: True, bad: False, "No [1] {}.": True}, strict_tools=frozenset(["tide"]))
    check({both: True, bad: True}, strict_tools=frozenset(["wait"]))
    opener = chat_format.opener if chat_format.prefers_bare else ""
    if chat_format.opener:
        texts = {f"So. {opener}{both}": True, f"So. {opener}{bad}": False}
        check(texts, strict_tools=frozenset(["tide"]))
    texts = {opener + both: True, '{"name": 1}': True, '{"name": "1"}': False, "No.": False}
    check(texts, response_schema=DOCUMENT)


@either_vocabulary
@pytest.mark.parametrize(
    ("name", "effort", "allowed"),
    [
        ("qwen3", None, ["", "<think>Hm {</think>\n\n"]),
        ("qwen3", "none", [""]),
        ("qwen3_thinking_2507", None, ["Hm {</think>\n\n"]),
        ("deepseek_r1_distill_v2", None, ["", "<think>Hm {</think>\n\n"]),
        ("mistral_medium_3_5", "high", ["", "[THINK]Hm[/THINK]"]),
        ("qwen2_5", None, [""]),
        ("gemma4", "high", ["", "<|channel>thought\nHm {\n<channel|>"]),
        ("gemma4_v10", None, [""]),
        ("gptoss", None, [FINAL, ANALYSIS + FINAL]),
    ],
)
def test_a_schema_starts_after_the_thinking(name, effort, allowed, with_markers):
    options = {"response_schema": DOCUMENT, "reasoning_effort": effort}
    planned = plan(real_template(name), with_markers, **options)
    for thinking in {"", "<think>Hm {</think>\n\n", *allowed}:
        text = thinking + '{"name": 1}'
        if name != "qwen3_thinking_2507" or not thinking.startswith("<"):
            assert allows(planned.grammar, text, with_markers) == (thinking in allowed)
        if thinking in allowed:
            assert read(planned.new_reader(), text).content == '{"name": 1}'
            assert not allows(planned.grammar, thinking + "No.", with_markers)


class Port(enum.Enum):
    OBAN = "oban (west)"
    DOVER = "12"


class Ebb(pydantic.BaseModel):
    kind: Literal["ebb"] = "ebb"


class Flood(pydantic.BaseModel):
    kind: Literal["flood"] = "flood"


class Forecast(pydantic.BaseModel, extra="forbid"):
    state: Ebb | Flood = pydantic.Field(discriminator="kind")
    ports: set[Port]
    calm: dict[Port, bool]
    id: pydantic.UUID4
    chart: pathlib.Path
    key: pydantic.SecretStr
    raw: bytes


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"state": {}},
        {"ports": ["leith"]},
        {"calm": {"leith": True}},
        {"calm": {"12": "maybe"}},
        {"id": str(uuid.NAMESPACE_DNS)},
    ],
)
def test_pydantics_ordinary_types_are_held_as_pydantic_holds_them(change):
    values = {
        "state": {"kind": "flood"},
        "ports": ["12"],
        "calm": {"oban (west)": True},
        "id": str(uuid.UUID(int=7, version=4)),
        **dict.fromkeys(["chart", "key", "raw"], "a/b"),
    }
    Forecast.model_validate(values)
    held = grammar.for_schema(Forecast.model_json_schema())
    assert allows(held, json.dumps(values | change)) == (not change)


class Short(pydantic.BaseModel, extra="forbid"):
    port: Port
    unit: Literal["m", "12", "null"]
    either: Literal["1", "true"] | None
    mixed: Literal["1", 2]
    code: str = pydantic.Field(pattern="^[0-9]{2}$")
    calm: bool = True


NESTED = {
    "type": "object",
    "properties": {
        "b": {"type": "array", "items": {"type": ["boolean", "null"]}},
        "A": {"type": "object", "properties": {"c": {"enum": ["x", "y"], "pattern": "x"}}},
        "d": {"anyOf": [{"type": "string"}, {"const": 1}]},
    },
    "required": ["b"],
}


@either_vocabulary
@pytest.mark.parametrize("name", ["qwen_xml", "gemma", "lfm2", "harmony"])
@pytest.mark.parametrize(
    "schema",
    [Short.model_json_schema(), {"enum": [{"a": 1}, {"b": "2"}]}, NESTED, {}],
    ids=["flat", "not_flat", "nested", "any"],
)
def test_whatever_a_grammar_allows_is_read_as_valid_arguments(name, schema, with_markers):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    planned, rng = plan(TEMPLATES[name], with_markers, **options), random.Random(0)
    vocabulary, first = byte_vocabulary(with_markers), start(planned.grammar, with_markers)
    endings = [
        "</parameter>",
        '<|"|>',
        "<|end|>",
        "</think>",
        "<channel|>",
        "\n</function>",
        *">\n:='\"})]",
    ]
    endings = [vocabulary.backend.encode(each).ids for each in endings]
    for _ in range(6):
        matcher, token_ids = first.deep_copy(), []
        while not matcher.is_stopped():
            allowed = [[i] for i, on in enumerate(matcher.compute_logit_bias()) if on]
            ways_out = [each for each in endings if matcher.validate_tokens(each) == len(each)]
            chosen = rng.choice(ways_out if ways_out and rng.random() < 0.3 else allowed)
            matcher.consume_tokens(chosen)
            token_ids += chosen
        reply = read(planned.new_reader(), vocabulary.decode(token_ids))
        assert len(reply.calls) == 1, reply
        jsonschema.validate(json.loads(reply.calls[0].arguments), schema)
