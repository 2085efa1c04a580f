"""Gemma 4: `<|tool_call>call:tide{days:3,port:<|"|>Oban<|"|>}<tool_call|>`."""

import json
import re
from collections.abc import Sequence

from loramux.text.chat.events import Arguments, Call, CallEnd, CallStart
from loramux.text.chat.formats.interface import ChatFormat, Tools
from loramux.text.chat.formats.literals import (
    KEY,
    RAW_QUOTE,
    bare_properties,
    dump,
    fields_rule,
    read_fields,
)
from loramux.text.chat.scanner import NAME, Reading, Scanner
from loramux.text.grammar import Rules, literal
from loramux.text.schemas import Schema, alternatives, is_only_of_type, plain_choices, plain_items

_CLOSER = "<tool_call|>"
_MAX_DEPTH = 4
"""Of values in Gemma's notation under a grammar. Each level costs a pass over its schema."""


class _Gemma(ChatFormat):
    def read_calls(self, text: Scanner, tools: Tools) -> Reading[None]:
        yield from text.expect(self.opener)
        yield from text.expect("call:")
        name = yield from text.span(NAME)
        yield from text.expect("{")
        yield CallStart(name)
        yield from read_fields(text, ":", "}")
        yield Arguments("}")
        yield CallEnd()
        yield from text.accept(_CLOSER)
        yield from text.accept(self.handover)

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "".join(
            f"{self.opener}call:{name}{_write(json.loads(arguments))}{_CLOSER}"
            for name, arguments in calls
        )

    def calls_rule(self, rules: Rules, tools: Tools, several: bool) -> str:
        values = _ValueRules(rules)
        function = rules.either(
            f"{literal('call:' + name)} {values.of(schema)}" for name, schema in tools.items()
        )
        call = f"{function} {rules.marker(_CLOSER)}"
        return f"{call} ({rules.marker(self.opener)} {call})*" if several else call


GEMMA = _Gemma(
    name="gemma",
    sign=r"<\|tool_call>",
    opener="<|tool_call>",
    other_markers=(_CLOSER, RAW_QUOTE),
    handover="<|tool_response>",
)


def _write(value: object) -> str:
    if isinstance(value, dict):
        fields = [
            f"{key if re.fullmatch(KEY + '+', key) else _write(key)}:{_write(value[key])}"
            for key in sorted(value, key=str.lower)
        ]
        return f"{{{','.join(fields)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_write, value))}]"
    is_raw = isinstance(value, str) and RAW_QUOTE not in value
    return f"{RAW_QUOTE}{value}{RAW_QUOTE}" if is_raw else dump(value)


class _ValueRules:
    """Values in Gemma's notation where that can carry their schema, and else in JSON."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._quote = rules, rules.marker(RAW_QUOTE)
        string = f"{self._quote} {rules.up_to(RAW_QUOTE)}"
        scalar = rules.schema({"type": ["number", "boolean", "null"]})
        value = rules.recursive(lambda value: [string, scalar, _list_of(value), _object_of(value)])
        self._any = {"string": string, "array": _list_of(value), "object": _object_of(value)}

    def of(self, schema: Schema, depth: int = 0) -> str:
        rules = self._rules
        for name, rule in self._any.items():
            if is_only_of_type(schema, name):
                return rule
        if choices := plain_choices(schema):
            return f"{self._quote} {rules.either(map(literal, choices))} {self._quote}"
        if depth == _MAX_DEPTH:
            return rules.schema(schema)
        if branches := alternatives(schema):
            return rules.either([self.of(each, depth + 1) for each in branches])
        if (items := plain_items(schema)) is not None:
            return _list_of(rules.either([self.of(items, depth + 1)]))
        if schema.get("type") == "object" and (properties := bare_properties(schema)) is not None:
            fields = {  # its templates sort the keys, so the model does
                key: f"{literal(key + ':')} {self.of(properties[key], depth + 1)}"
                for key in sorted(properties, key=str.lower)
            }
            return f'"{{" {fields_rule(rules, fields, schema.get("required", ()), ",")} "}}"'
        return rules.schema(schema)


def _list_of(item: str) -> str:
    return f'"[" ({item} ("," {item})*)? "]"'


def _object_of(value: str) -> str:
    field = f"/{KEY}+:/ {value}"
    return f'"{{" ({field} ("," {field})*)? "}}"'
