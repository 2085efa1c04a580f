"""LFM2 and 2.5, in Python: `<|tool_call_start|>[tide(port='Oban', days=3)]<|tool_call_end|>`.

Where keyword arguments cannot carry a schema, the grammar has the call written `tide(**{...})`.
"""

import json
from collections.abc import Sequence

from loramux.text.chat.events import Arguments, Call, CallEnd, CallStart
from loramux.text.chat.formats.interface import ANY_ARGUMENTS, ChatFormat, Tools
from loramux.text.chat.formats.json_calls import read_call_objects
from loramux.text.chat.formats.literals import KEY, bare_properties, dump, fields_rule, read_fields
from loramux.text.chat.scanner import NAME, SPACE, Reading, Scanner
from loramux.text.grammar import Rules, literal
from loramux.text.schemas import Schema, alternatives, is_only_of_type, plain_choices

_CLOSER = "<|tool_call_end|>"
_PYTHON_VALUES = {
    "string": r"/'([^'\\\n]|\\[\\'\x22nrt])*'/",
    "boolean": '"True" | "False"',
    "null": '"None"',
}


class _Lfm2(ChatFormat):
    def read_calls(self, text: Scanner, tools: Tools) -> Reading[None]:
        yield from text.expect(self.opener)
        yield from text.accept("[")
        yield from text.span(SPACE)
        if (yield from text.sees("{")):  # these models write JSON if the system prompt says so
            yield from read_call_objects(text)
        else:
            yield from _read_call(text)
            while (yield from text.accept(",")):
                yield from _read_call(text)
        yield from text.accept("]")
        yield from text.accept(_CLOSER)

    def write_calls(self, calls: Sequence[Call]) -> str:
        written = [f"{name}({_write_arguments(json.loads(values))})" for name, values in calls]
        return f"{self.opener}[{', '.join(written)}]{_CLOSER}"

    def calls_rule(self, rules: Rules, tools: Tools, several: bool) -> str:
        call = rules.either(
            f'{literal(name + "(")} {_arguments_rule(rules, schema)} ")"'
            for name, schema in tools.items()
        )
        more = f'(", " {call})*' if several else ""
        return f'"[" {call} {more} "]" {rules.marker(_CLOSER)}'


LFM2 = _Lfm2(
    name="lfm2",
    sign=r"<\|tool_call_start\|>|List of tools: (<\|tool_list_start\|>)?\[",
    opener="<|tool_call_start|>",
    other_markers=(_CLOSER,),
)


def _read_call(text: Scanner) -> Reading[None]:
    yield from text.span(SPACE)
    name = yield from text.span(NAME)
    yield from text.expect("(")
    yield CallStart(name)
    if (yield from text.accept("**{")):
        yield from read_fields(text, ":", "}")
        yield from text.expect(")")
    else:
        yield from read_fields(text, "=", ")")
    yield Arguments("}")
    yield CallEnd()


def _write_arguments(values: object) -> str:
    def write(value: object) -> str:
        return dump(value) if isinstance(value, str | list | dict) else repr(value)

    if not isinstance(values, dict):
        return write(values)
    return ", ".join(f"{key}={write(value)}" for key, value in values.items())


def _arguments_rule(rules: Rules, schema: Schema) -> str:
    if schema == ANY_ARGUMENTS:
        field = rules.either(
            [f"/{KEY}+=/ ({' | '.join(_PYTHON_VALUES.values())} | {rules.schema({})})"]
        )
        return f'({field} (", " {field})*)?'
    if (properties := bare_properties(schema)) is None:
        return f'"**" {rules.schema(schema)}'
    fields = {
        key: f"{literal(key + '=')} {_value_rule(rules, each)}" for key, each in properties.items()
    }
    return fields_rule(rules, fields, schema.get("required", ()), ", ")


def _value_rule(rules: Rules, schema: Schema) -> str:
    """JSON, or for the simplest values Python too."""
    ways = [rules.schema(schema)]
    for branch in alternatives(schema) or [schema]:
        ways += [literal(f"'{each}'") for each in plain_choices(branch)]
        ways += [rule for name, rule in _PYTHON_VALUES.items() if is_only_of_type(branch, name)]
    return rules.either(ways)
