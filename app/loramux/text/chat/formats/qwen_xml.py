"""Qwen3-Coder, Qwen 3.5 and later, and Nemotron 3.

    <tool_call>
    <function=tide>
    <parameter=port>
    Oban
    </parameter>
    </function>
    </tool_call>

Strings have no quotes, so only the tool's schema tells `12` the text from 12 the number. Where XML
cannot carry a schema, the grammar has the call written as Hermes's JSON, which is read here too.
"""

import ast
import json
import re
from collections.abc import Sequence

from loramux.text.chat.events import Arguments, Call, CallEnd, CallStart
from loramux.text.chat.formats.hermes import HERMES
from loramux.text.chat.formats.interface import ANY_ARGUMENTS, ChatFormat, Tools
from loramux.text.chat.formats.json_calls import read_call_objects
from loramux.text.chat.scanner import MalformedError, Reading, Scanner, parse_json
from loramux.text.grammar import Rules, literal
from loramux.text.schemas import (
    Schema,
    allowed_types,
    flat_properties,
    is_any_string,
    json_type,
    plain_choices,
)

_NAME = re.compile(r"[^<>\n]*")
_END_OF_VALUE = "</parameter>"


class _QwenXml(ChatFormat):
    def read_calls(self, text: Scanner, tools: Tools) -> Reading[None]:
        yield from text.expect(self.opener)
        if (yield from text.accept("<function=")):
            yield from _read_function(text, tools)
        else:
            yield from read_call_objects(text)
        yield from text.accept(HERMES.closer)

    def write_calls(self, calls: Sequence[Call]) -> str:
        lines = []
        for name, arguments in calls:
            lines += [self.opener, f"<function={name}>"]
            values = json.loads(arguments)
            for key, value in values.items() if isinstance(values, dict) else [("value", values)]:
                written = value if isinstance(value, str) else _dump(value)
                lines += [f"<parameter={key}>", written, _END_OF_VALUE]
            lines += ["</function>", HERMES.closer]
        return "\n".join(lines)

    def calls_rule(self, rules: Rules, tools: Tools, several: bool) -> str:
        function = rules.either(_function_rule(rules, name, tools) for name in tools)
        line = literal("\n")
        call = f"{line} {function} {line} {rules.marker(HERMES.closer)}"
        return f"{call} ({line} {rules.marker(self.opener)} {call})*" if several else call


QWEN_XML = _QwenXml(
    name="qwen_xml",
    sign=r"<tool_call>\s*<function=",
    opener=HERMES.opener,
    other_markers=(HERMES.closer,),
)


def _read_function(text: Scanner, tools: Tools) -> Reading[None]:
    name = yield from text.span(_NAME)
    yield from text.expect(">")
    yield CallStart(name)
    yield Arguments("{")
    separator = ""
    while (yield from text.expect("<parameter=", "</function>")) == "<parameter=":
        key = yield from text.span(_NAME)
        yield from text.expect(">")
        yield from text.accept("\n", after=None)
        yield Arguments(f"{separator}{_dump(key)}: ")
        separator = ", "
        properties = tools[name].get("properties")
        schema = properties.get(key) if isinstance(properties, dict) else None
        ends = ["\n" + _END_OF_VALUE, _END_OF_VALUE]
        if is_any_string(schema):
            yield Arguments('"')
            yield from text.until(ends, lambda piece: Arguments(_dump(piece)[1:-1]))
            yield Arguments('"')
        else:
            written = yield from text.until(ends)
            while (
                schema and _ends_in_json_string(written) and (yield from text.sees(_END_OF_VALUE))
            ):
                yield from text.accept(_END_OF_VALUE)
                written += _END_OF_VALUE + (yield from text.until(ends))
            yield Arguments(_as_json(written, allowed_types(schema, tools[name])))
        yield from text.expect(_END_OF_VALUE)
    yield Arguments("}")
    yield CallEnd()


def _ends_in_json_string(written: str) -> bool:
    """Whether a value in JSON, as a grammar has it written, goes on past an end marker."""
    num_quotes = re.sub(r"\\.", "", written).count('"')
    return written.startswith(("{", "[", '"')) and "\n" not in written and num_quotes % 2 == 1


def _as_json(written: str, types: frozenset[str]) -> str:
    """JSON or, as some templates write, Python, if that gives an allowed type. Else a string."""
    try:
        return written.strip() if json_type(parse_json(written)) in types else _dump(written)
    except MalformedError:
        pass
    try:
        value = ast.literal_eval(written.strip())
        if json_type(value) in types - {"string"}:
            return _dump(value).encode().decode()  # refuses half a surrogate pair
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        pass
    return _dump(written)


def _function_rule(rules: Rules, name: str, tools: Tools) -> str:
    schema = tools[name]
    properties = flat_properties(schema)
    if properties is None or not all(map(_NAME.fullmatch, properties or ())):
        if schema != ANY_ARGUMENTS:
            return HERMES.object_rule(rules, name, tools)
        start, key = literal("\n<parameter="), r"/[^<>\n]+>\n/"
        parameters = [f"({start} {key} {rules.up_to(_END_OF_VALUE)})*"]
    else:
        required = set(schema.get("required", ()))
        parameters = [
            _parameter_rule(rules, key, each) + ("" if key in required else "?")
            for key, each in properties.items()
        ]
    return " ".join([literal(f"<function={name}>"), *parameters, literal("\n</function>")])


def _parameter_rule(rules: Rules, key: str, schema: Schema) -> str:
    start, end = literal(f"\n<parameter={key}>\n"), "\n" + _END_OF_VALUE
    if is_any_string(schema):
        return f"({start} {rules.up_to(_END_OF_VALUE)})"
    if choices := plain_choices(schema):
        return f"({start} {rules.either(literal(each + end) for each in choices)})"
    return f"({start} {rules.schema(schema)} {literal(end)})"


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
