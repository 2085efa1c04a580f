"""What most formats share: a call is `{"name": ..., "arguments": {...}}`, between some markers."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from loramux.text.chat.events import Arguments, Call, CallEnd, CallStart
from loramux.text.chat.formats.interface import ChatFormat, Tools
from loramux.text.chat.scanner import SPACE, MalformedError, Reading, Scanner, parse_json
from loramux.text.grammar import Rules, literal

_BETWEEN_CALLS = re.compile(r"[\s,;]*")


@dataclass(frozen=True, kw_only=True)
class JsonCalls(ChatFormat):
    """Calls are written as `opener before CALL between CALL after closer`, and read loosely."""

    before: str = "["
    between: str | None = ", "
    """None if each call has an opener and a closer of its own."""
    after: str = "]"
    closer: str = ""
    arguments_key: str = "arguments"

    @property
    def markers(self) -> frozenset[str]:
        return super().markers | {self.closer}

    def read_calls(self, text: Scanner, tools: Tools) -> Reading[None]:
        yield from text.accept(self.opener)
        yield from read_call_objects(text)
        yield from text.accept(self.closer)

    def write_calls(self, calls: Sequence[Call]) -> str:
        opener = "" if self.prefers_bare else self.opener
        objects = [f"{self._head(name)}{arguments}}}" for name, arguments in calls]
        groups = objects if self.between is None else [self.between.join(objects)]
        return "\n".join(opener + self.before + each + self.after + self.closer for each in groups)

    def calls_rule(self, rules: Rules, tools: Tools, several: bool) -> str:
        call = rules.either(self.object_rule(rules, name, tools) for name in tools)
        before, end = literal(self.before), f"{literal(self.after)} {rules.marker(self.closer)}"
        if self.between is None:
            between = " ".join([end, literal("\n"), rules.marker(self.opener), before])
        else:
            between = literal(self.between)
        return f"{before} {call} ({between} {call})* {end}" if several else f"{before} {call} {end}"

    def object_rule(self, rules: Rules, name: str, tools: Tools) -> str:
        return f"{literal(self._head(name))} {rules.schema(tools[name])} {literal('}')}"

    def _head(self, name: str) -> str:
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '


def read_call_objects(text: Scanner) -> Reading[None]:
    """One call or several, in a list or not."""
    is_list = yield from text.accept("[")
    yield from text.expect("{")
    yield from _read_fields(text)
    while (yield from text.accept("{", after=_BETWEEN_CALLS)):
        yield from _read_fields(text)
    yield from text.accept("]" if is_list else ";")


def read_named_call(text: Scanner, name: str) -> Reading[None]:
    """The rest of a call whose name stands outside the JSON: its arguments."""
    yield from text.span(SPACE)
    if (yield from text.peek()) != "{":
        raise MalformedError
    yield CallStart(name)
    yield from text.json(Arguments)
    yield Arguments("}")
    yield CallEnd()


def _read_fields(text: Scanner) -> Reading[None]:
    """The rest of a call's object. Its arguments stream if its name comes before them."""
    fields: dict[object, str] = {}
    is_streamed = False
    while not fields or (yield from text.expect(",", "}")) == ",":
        yield from text.span(SPACE)
        if (yield from text.peek()) != '"':
            raise MalformedError
        key = parse_json((yield from text.json()))
        key = "arguments" if key == "parameters" else key
        yield from text.expect(":")
        yield from text.span(SPACE)
        if key in fields or (yield from text.peek()) != ("{" if key == "arguments" else '"'):
            raise MalformedError
        if streams := key == "arguments" and "name" in fields:
            is_streamed = True
            yield CallStart(json.loads(fields["name"]))
        fields[key] = yield from text.json(Arguments if streams else None)
    if "name" not in fields:
        raise MalformedError
    if not is_streamed:
        yield CallStart(json.loads(fields["name"]))
    yield Arguments("}" if is_streamed else fields.get("arguments", "{}"))
    yield CallEnd()
