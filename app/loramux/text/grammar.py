"""Grammars for structured output, written in llguidance's Lark dialect for an engine to follow.

A schema's size says little about its cost. 10,000 optional properties compile for half a minute,
and a chain of 2,000 references overflows the stack, which ends the process. So each grammar is
compiled once in the sandbox, under limits, before an engine sees it.
"""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from loramux.concurrency.fork_server import ChildDiedError
from loramux.concurrency.limits import Limits
from loramux.concurrency.stack import call_with_stack
from loramux.errors import RequestError
from loramux.text.sandbox import MEMORY_LIMIT_BYTES, sandbox

Schema = Mapping[str, Any]

MAX_SCHEMA_BYTES = 2**20
"""Of a response format, or of all the tools that a forced call chooses among."""
TRIAL_CPU_S = 0.4
"""The engine takes as long again, which keeps the two within a second."""

_TRIAL_WALL_S = 30.0
_TRIAL_STACK_BYTES = 8 * 2**20  # half of what the engine compiles with
_LONG_LITERAL = 256
_LARGE_COUNT = re.compile(r"\{\d{3}")
# With free whitespace a weak model can write spaces until the context is full.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class Grammar:
    rules: Sequence[str]
    schemas: Sequence[Schema]
    param: str
    """The request's field that errors point to."""

    def write(self) -> str:
        """The text that llguidance compiles. This visits every part of every schema."""
        options = []
        if any(map(_dictates_long_text, _objects(self.schemas))):
            options.append('%llguidance {"no_forcing": true}')
        return LLMatcher.grammar_from_lark("\n".join([*options, *self.rules]))


def for_schema(schema: Schema) -> Grammar:
    return _with_schemas(["start: schema_0"], [schema], "response_format")


def for_tool_calls(parameters: Sequence[tuple[str, Schema]], several: bool) -> Grammar:
    """A JSON list of calls, each `{"name": ..., "arguments": ...}`, given each tool's schema."""
    rules = [
        'start: "[" call (", " call)* "]"' if several else 'start: "[" call "]"',
        "call: " + " | ".join(f"call_{index}" for index in range(len(parameters))),
    ]
    for index, (name, _) in enumerate(parameters):
        opening = json.dumps(f'{{"name": "{name}", "arguments": ', ensure_ascii=False)
        rules.append(f'call_{index}: {opening} schema_{index} "}}"')
    return _with_schemas(rules, [{"type": "object", **schema} for _, schema in parameters], "tools")


def try_compiling(text: str, param: str) -> None:
    """Raise `RequestError` unless an engine can compile this grammar safely and soon."""
    limits = Limits(cpu_s=TRIAL_CPU_S, wall_s=_TRIAL_WALL_S, memory_bytes=MEMORY_LIMIT_BYTES)
    trial = functools.partial(call_with_stack, _TRIAL_STACK_BYTES, _find_error, text)
    try:
        error = sandbox().call(limits.apply, trial)
    except ChildDiedError:
        raise RequestError(
            f"The schema is too complex: compiling it passed the limit of {TRIAL_CPU_S:g} s, or of "
            "memory or depth. Use fewer optional properties, alternatives, patterns or $refs",
            param,
        ) from None
    if error:
        raise RequestError(f"The grammar cannot be followed: {error.splitlines()[0]:.500}", param)


def _with_schemas(rules: list[str], schemas: Sequence[Schema], param: str) -> Grammar:
    """Add schema_0, schema_1 and so on. As a rule of its own, each is the root of its `$ref`s."""
    num_bytes = 0
    for index, schema in enumerate(schemas):
        text = json.dumps({"x-guidance": _LAYOUT, **schema})
        num_bytes += len(text)
        if num_bytes > MAX_SCHEMA_BYTES:
            message = f"A request's schemas have at most {MAX_SCHEMA_BYTES} bytes together"
            raise RequestError(message, param)
        rules.append(f"schema_{index}: %json {text}")
    return Grammar(rules, schemas, param)


def _find_error(text: str) -> str:
    matcher = LLMatcher(LLTokenizer("byte"), text, log_level=0)
    if not matcher.is_error():
        matcher.compute_bitmask()
    return matcher.get_error()


def _dictates_long_text(schema: dict[str, Any]) -> bool:
    """Whether the schema may leave the model no choice for a long stretch.

    llguidance tokenises all of such a stretch for each mask, on the thread that steps: 50 ms for a
    constant of 48 KB. `no_forcing` lets the model split the same text into tokens as it likes.
    """
    literals = [*schema, schema.get("const"), schema.get("pattern")]
    for name in ("enum", "required"):
        literals += schema[name] if isinstance(schema.get(name), list) else []
    counts = [schema.get("minItems"), schema.get("minLength")]
    return (
        any(len(str(literal)) > _LONG_LITERAL for literal in literals)
        or any(isinstance(count, int | float) and count >= 100 for count in counts)
        or bool(_LARGE_COUNT.search(str(schema.get("pattern"))))
    )


def _objects(schemas: Sequence[Schema]) -> Iterator[dict[str, Any]]:
    """Every JSON object, at any depth."""
    pending: list[Any] = list(schemas)
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value
