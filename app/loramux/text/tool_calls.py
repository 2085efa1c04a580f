"""Tool calls: how each family of models writes them, and finding them in a reply."""

import json
import re
import secrets
import string
from typing import NamedTuple

from loramux.errors import RequestError
from loramux.text.stop_strings import find_partial_match


class CallFormat(NamedTuple):
    """How a family of models writes calls. Every format is JSON objects between some markers."""

    openers: tuple[str, ...]
    """Calls begin at the first of these, anywhere in the text."""
    bare_openers: tuple[str, ...] = ()
    """Or the whole reply is calls, if it begins with one of these."""
    other_markers: tuple[str, ...] = ()

    @property
    def markers(self) -> frozenset[str]:
        """Some are special tokens, which must stay in the text for `CallReader` to see them."""
        return frozenset((*self.openers, *self.other_markers))


FORCED = CallFormat((), bare_openers=("[",))
"""What `grammar.for_tool_calls` makes any model write."""
_FORMATS_BY_TEMPLATE_TEXT = {
    "[TOOL_CALLS]": CallFormat(("[TOOL_CALLS]",), (), ("[CALL_ID]", "[ARGS]")),  # Mistral
    "<tool_call>": CallFormat(("<tool_call>",), (), ("</tool_call>",)),  # Hermes and Qwen
    "ipython": CallFormat(("<|python_tag|>",), bare_openers=("{",)),  # Llama 3
}
_BETWEEN_CALLS = re.compile(r"(?:\[TOOL_CALLS]|</?tool_call>|<\|python_tag\|>|[\s\[\],;])*")
_NAME_THEN_ARGUMENTS = re.compile(r"([\w.-]+)(?:\[CALL_ID]\w+)?(?:\[ARGS])?(?=\{)")  # newer Mistral


class ToolUse(NamedTuple):
    """The calls that one chat request allows."""

    names: frozenset[str]
    call_format: CallFormat
    several: bool


class Call(NamedTuple):
    id: str
    name: str
    arguments: str
    """A JSON object."""


def find_call_format(template: str) -> CallFormat:
    for text, call_format in _FORMATS_BY_TEMPLATE_TEXT.items():
        if text in template:
            return call_format
    raise RequestError(
        "tool_choice 'auto' needs a chat template in the Hermes/Qwen, Llama 3 or Mistral format; "
        "'required' and a named tool work with any model",
        "tool_choice",
    )


class CallReader:
    """Splits one reply, as it streams, into content and calls.

    Text from an opener onwards is held to the end. If it then proves not to be whole calls of the
    request's tools, it is content after all: nothing that the model wrote is lost or mended.
    """

    def __init__(self, use: ToolUse) -> None:
        self.calls: list[Call] = []
        """Known once the last text has been fed."""
        self._use = use
        self._held = ""
        self._at_start = True
        self._in_calls = False

    def feed(self, text: str, last: bool) -> str:
        """Return the text that is now known to be content."""
        self._held += text
        content = "" if self._in_calls else self._release_content()
        if last:
            calls = _parse_calls(self._held, self._use.names) if self._in_calls else []
            self.calls = calls if self._use.several else calls[:1]
            content += "" if calls else self._held
        return content

    def _release_content(self) -> str:
        openers, bare_openers, _ = self._use.call_format
        if self._at_start:
            if not self._held.strip():
                return ""
            self._at_start = False
            if self._held.lstrip().startswith(bare_openers):
                self._in_calls = True
                return ""
        starts = [start for opener in openers if (start := self._held.find(opener)) >= 0]
        self._in_calls = bool(starts)
        end = min(starts) if starts else find_partial_match(self._held, openers)
        content, self._held = self._held[:end], self._held[end:]
        return content


def _parse_calls(text: str, names: frozenset[str]) -> list[Call]:
    calls, position = [], _skip_markers(text, 0)
    while position < len(text):
        named = _NAME_THEN_ARGUMENTS.match(text, position)
        try:
            found, position = json.JSONDecoder().raw_decode(
                text, named.end() if named else position
            )
            name = named[1] if named else found["name"]
            arguments = found if named else found.get("arguments", found.get("parameters", {}))
            if name not in names or not isinstance(arguments, dict):
                return []
            calls.append(Call(_new_call_id(), name, json.dumps(arguments, allow_nan=False)))
        except (ValueError, TypeError, KeyError, RecursionError):
            return []
        position = _skip_markers(text, position)
    return calls


def _skip_markers(text: str, position: int) -> int:
    match = _BETWEEN_CALLS.match(text, position)
    return match.end() if match else position


def _new_call_id() -> str:
    """Nine letters and digits, which Mistral's templates insist on when the call comes back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
