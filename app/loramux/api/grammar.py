"""Grammars for structured output, in llguidance's format. The engine compiles and checks them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher

from loramux.api.openai.bodies import Function, ResponseFormat
from loramux.errors import RequestError
from loramux.gateway import limits

# With free whitespace a weak model can write spaces until the context is full.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def for_response_format(response_format: ResponseFormat | None) -> str | None:
    if response_format is None or response_format.type == "text":
        return None
    given = response_format.json_schema
    return for_schema(given.content if given else {"type": "object"})


def for_schema(schema: Mapping[str, Any]) -> str:
    (rule,) = _json_rules([schema], "response_format")
    return LLMatcher.grammar_from_lark(f"start: {rule}")


def for_tool_calls(functions: Sequence[Function], several: bool) -> str:
    """A JSON list of calls, each `{"name": ..., "arguments": ...}`."""
    rules = [
        'start: "[" call (", " call)* "]"' if several else 'start: "[" call "]"',
        "call: " + " | ".join(f"call_{index}" for index in range(len(functions))),
    ]
    arguments = _json_rules([{"type": "object", **each.parameters} for each in functions], "tools")
    for index, function in enumerate(functions):
        # Each schema is a rule of its own, so that its `$ref`s still start from its own root.
        opening = json.dumps(f'{{"name": "{function.name}", "arguments": ', ensure_ascii=False)
        rules.append(f'call_{index}: {opening} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {arguments[index]}")
    return LLMatcher.grammar_from_lark("\n".join(rules))


def _json_rules(schemas: Sequence[Mapping[str, Any]], param: str) -> list[str]:
    rules, num_bytes = [], 0
    for schema in schemas:
        text = json.dumps({"x-guidance": _LAYOUT, **schema})
        num_bytes += len(text)
        if num_bytes > limits.MAX_SCHEMA_BYTES:
            message = f"A request's schemas have at most {limits.MAX_SCHEMA_BYTES} bytes together"
            raise RequestError(message, param)
        rules.append(f"%json {text}")
    return rules
