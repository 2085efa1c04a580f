"""Arguments that are nearly JSON, as Gemma and LFM2 write them, turned into JSON as they come.

One reader takes both notations, and JSON itself. So where a notation cannot carry a schema, the
grammar has the value written as JSON.
"""

import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence

from loramux.text.chat.events import Arguments
from loramux.text.chat.scanner import SPACE, MalformedError, Reading, Scanner, parse_json
from loramux.text.grammar import Rules, literal
from loramux.text.schemas import Schema, flat_properties

RAW_QUOTE = '<|"|>'
"""Gemma's. Nothing is escaped between two of them."""
KEY = r"[^\s\x00-\x1f\x22'<>:=,(){}\[\]*]"
"""A character of a key that needs no quotes."""

_KEY = re.compile(f"{KEY}*")
_WORD = re.compile(r"[\w.+-]*")
_QUOTES = (RAW_QUOTE, '"', "'")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_MAX_DEPTH = 64


def read_fields(text: Scanner, assign: str, end: str, depth: int = 0) -> Reading[None]:
    """Read `key assign value, ...` and `end`. The JSON's closing brace is left to the caller."""
    yield Arguments("{")
    for separator in _separators():
        if not (yield from _has_item(text, end, is_first=not separator)):
            return
        yield Arguments(separator)
        if quote := (yield from text.accept(*_QUOTES)):
            yield from _read_string(text, quote)
        elif key := (yield from text.span(_KEY)):
            yield Arguments(dump(key))
        else:
            raise MalformedError
        yield from text.expect(assign)
        yield Arguments(": ")
        yield from _read_value(text, depth + 1)


def bare_properties(schema: Schema) -> dict[str, Schema] | None:
    """As `flat_properties`, if no key needs quotes."""
    properties = flat_properties(schema)
    is_bare = all(0 < len(key) <= 128 and _KEY.fullmatch(key) for key in properties or ())
    return properties if is_bare else None


def fields_rule(
    rules: Rules, fields: Mapping[str, str], required: Sequence[str], comma: str
) -> str:
    """Each field's expression in order, with `comma` between those that are there."""
    ways, rest = ['""'], ""  # built from the last field to the first
    for key, field in reversed(list(fields.items())):
        ways = [f"{field} {rest}", *([] if key in required else ways)]
        optional = "" if key in required else "?"
        rest = rules.either([f"({literal(comma)} {field}){optional} {rest}"])
    return rules.either(ways)


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _separators() -> Iterator[str]:
    yield ""
    while True:
        yield ", "


def _has_item(text: Scanner, end: str, is_first: bool) -> Reading[bool]:
    """Read up to the next item of a list, or else its end."""
    if not is_first and (yield from text.expect(",", end)) == end:
        return False
    yield from text.span(SPACE)
    if not (yield from text.peek()):
        raise MalformedError
    return not (yield from text.accept(end))


def _read_value(text: Scanner, depth: int) -> Reading[None]:
    if depth > _MAX_DEPTH:
        raise MalformedError
    yield from text.span(SPACE)
    opener = yield from text.accept(*_QUOTES, "{", "[")
    if opener == "{":
        yield from read_fields(text, ":", "}", depth)
        yield Arguments("}")
    elif opener == "[":
        yield Arguments("[")
        for separator in _separators():
            if not (yield from _has_item(text, "]", is_first=not separator)):
                break
            yield Arguments(separator)
            yield from _read_value(text, depth + 1)
        yield Arguments("]")
    elif opener:
        yield from _read_string(text, opener)
    else:
        word = yield from text.span(_WORD)
        word = _PYTHON_WORDS.get(word, word)
        parse_json(word)
        yield Arguments(word)


def _read_string(text: Scanner, quote: str) -> Reading[None]:
    """The rest of a string, after its opening quote."""
    ends = [quote] if quote == RAW_QUOTE else [quote, "\\"]
    yield Arguments('"')
    while True:
        yield from text.until(ends, lambda piece: Arguments(dump(piece)[1:-1]))
        if (yield from text.expect(*ends)) == "\\":
            yield Arguments((yield from _read_escape(text, quote)))
        elif quote == "'" and (yield from text.peek()).isalpha():
            yield Arguments("'")  # an apostrophe: some templates escape nothing
        else:
            break
    yield Arguments('"')


def _read_escape(text: Scanner, quote: str) -> Reading[str]:
    """What follows a backslash, in JSON. As in Python, an unknown escape keeps its backslash."""
    letter = yield from text.peek()
    if count := _HEX_DIGITS.get(letter):
        digits = (yield from text.peek(1 + count))[1:]
        if re.fullmatch(f"[0-9a-fA-F]{{{count}}}", digits) and int(digits, 16) <= sys.maxunicode:
            text.position += 1 + count
            return json.dumps(chr(int(digits, 16)))[1:-1]
    if letter and (letter in "\\\"'bfnrt" or letter + quote == '/"'):
        text.position += 1
        return letter if letter == "'" else "\\" + letter
    return "\\\\"
