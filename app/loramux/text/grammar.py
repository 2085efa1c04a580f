"""Grammars for structured output, written in llguidance's Lark dialect for an engine to follow.

A schema's size says little about its cost. 10,000 optional properties compile for half a minute,
and a chain of 2,000 references overflows the stack, which ends the process. So each grammar is
compiled once in the sandbox, under limits, before an engine sees it.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from loramux.concurrency.fork_server import ChildDiedError
from loramux.concurrency.limits import Limits
from loramux.concurrency.stack import call_with_stack
from loramux.errors import RequestError
from loramux.text.sandbox import MEMORY_LIMIT_BYTES, sandbox
from loramux.text.schemas import Schema, restate
from loramux.text.vocabulary import Vocabulary

MAX_SCHEMA_BYTES = 2**20
"""Of a response format, or of all the tools that a grammar holds."""
TRIAL_CPU_S = 0.4
"""The engine takes as long again, which keeps the two within a second."""

_TRIAL_WALL_S = 30.0
_TRIAL_STACK_BYTES = 8 * 2**20  # half of what the engine compiles with
_LONG_LITERAL = 256
_TOKEN_ID = re.compile(r"<\[\d+]>")
_MARKER = re.compile(r"(<[^<>]+>)")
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
        rules = list(self.rules)
        for index, schema in enumerate(self.schemas):  # as a rule, each is the root of its `$ref`s
            text = json.dumps({"x-guidance": _LAYOUT, **restate(schema, schema)})
            rules.append(f"schema_{index}: %json {text}")
        return LLMatcher.grammar_from_lark("\n".join([*options, *rules]))


class Rules:
    """Collects a grammar's rules. Each method gives an expression to use in further ones."""

    def __init__(self, vocabulary: Vocabulary | None, param: str) -> None:
        self._vocabulary, self._param = vocabulary, param
        self._rules: list[str] = []
        self._schemas: list[Schema] = []
        self._num_bytes = 0
        self._texts_up_to: dict[tuple[str, str], str] = {}

    def grammar(self, start: str) -> Grammar:
        return Grammar([f"start: {start}", *self._rules], self._schemas, self._param)

    def schema(self, schema: Schema) -> str:
        self._num_bytes += len(json.dumps(schema))
        if self._num_bytes > MAX_SCHEMA_BYTES:
            message = f"A request's schemas have at most {MAX_SCHEMA_BYTES} bytes together"
            raise RequestError(message, self._param)
        self._schemas.append(schema)
        return f"schema_{len(self._schemas) - 1}"

    def either(self, expressions: Iterable[str]) -> str:
        return self._define("rule", " | ".join(expressions))

    def recursive(self, expressions: Callable[[str], Iterable[str]]) -> str:
        """As `either`, of what the function makes of the result's own name."""
        name, index = self.either([]), len(self._rules) - 1
        self._rules[index] += " | ".join(expressions(name))
        return name

    def terminal(self, expression: str) -> str:
        return self._define("TEXT", expression)

    def marker(self, text: str) -> str:
        """Text with markers, each as its own token if it has one: llguidance tells them apart."""
        pieces = [self._token(each) or literal(each) for each in split_markers(text)]
        return f"({' '.join(pieces)})" if pieces else ""

    def up_to(self, marker: str, text: str = "/(?s:.*)/") -> str:
        """Text that ends with its first `marker`, as one token or spelled out."""
        if (marker, text) not in self._texts_up_to:
            ways = [self._define("rule", f"{text} {literal(marker)}", "[lazy]")]
            ways += [f"{text} {token}"] if (token := self._token(marker)) else []
            self._texts_up_to[marker, text] = self.either(ways)
        return self._texts_up_to[marker, text]

    def _token(self, text: str) -> str | None:
        token_id = self._vocabulary.marker_ids.get(text) if self._vocabulary else None
        return None if token_id is None else f"<[{token_id}]>"

    def _define(self, kind: str, expression: str, options: str = "") -> str:
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def split_markers(text: str) -> list[str]:
    """The pieces that may each be a special token, and the text between them."""
    return [piece for piece in _MARKER.split(text) if piece]


def for_schema(schema: Schema) -> Grammar:
    rules = Rules(None, "response_format")
    return rules.grammar(rules.schema(schema))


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


def _find_error(text: str) -> str:
    text = _TOKEN_ID.sub("<[0]>", text)  # the trial's vocabulary is only the bytes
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
