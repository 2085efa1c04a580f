"""Mistral's two formats. Each reads the other's calls too.

Older:  [TOOL_CALLS][{"name": "tide", "arguments": {"port": "Oban"}}]
Newer:  [TOOL_CALLS]tide[ARGS]{"port": "Oban"}
"""

from collections.abc import Sequence

from loramux.text.chat.events import Call
from loramux.text.chat.formats.interface import Tools
from loramux.text.chat.formats.json_calls import JsonCalls, read_call_objects, read_named_call
from loramux.text.chat.scanner import NAME, SPACE, Reading, Scanner
from loramux.text.grammar import Rules, literal

_CALLS, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class _Listed(JsonCalls):
    def read_calls(self, text: Scanner, tools: Tools) -> Reading[None]:
        yield from text.expect(_CALLS)
        yield from text.span(SPACE)
        name = yield from text.span(NAME)
        if not name:
            yield from read_call_objects(text)
            return
        if (yield from text.accept(_ID)):
            yield from text.span(NAME)
        yield from text.accept(_ARGUMENTS)
        yield from read_named_call(text, name)


class _Named(_Listed):
    def write_calls(self, calls: Sequence[Call]) -> str:
        return "".join(_CALLS + name + _ARGUMENTS + arguments for name, arguments in calls)

    def calls_rule(self, rules: Rules, tools: Tools, several: bool) -> str:
        call = rules.either(
            f"{literal(name)} {rules.marker(_ARGUMENTS)} {rules.schema(schema)}"
            for name, schema in tools.items()
        )
        return f"{call} ({rules.marker(_CALLS)} {call})*" if several else call


MISTRAL_LIST = _Listed(
    name="mistral_list", sign=r"\[TOOL_CALLS]\s*\[", opener=_CALLS, other_markers=(_ID, _ARGUMENTS)
)
MISTRAL = _Named(
    name="mistral", sign=r"\[TOOL_CALLS]", opener=_CALLS, other_markers=(_ID, _ARGUMENTS)
)
