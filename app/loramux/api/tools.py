"""Tool calls: telling a model about its tools, and finding its calls in its text."""

import json
import re
import secrets
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from loramux.api import grammar
from loramux.api.openai.bodies import ChatBody, Conversation, Tool
from loramux.errors import RequestError
from loramux.text.transcript import find_partial_match


class CallFormat(NamedTuple):
    """How a family of models writes calls. Every format is JSON objects between some markers."""

    openers: tuple[str, ...]
    """Calls begin at the first of these, anywhere in the text."""
    bare_openers: tuple[str, ...] = ()
    """Or the whole reply is calls, if it begins with one of these."""


FORCED = CallFormat((), bare_openers=("[",))
"""What `grammar.for_tool_calls` makes any model write."""
_FORMATS_BY_TEMPLATE_TEXT = {
    "[TOOL_CALLS]": CallFormat(("[TOOL_CALLS]",)),  # Mistral
    "<tool_call>": CallFormat(("<tool_call>",)),  # Hermes and Qwen
    "ipython": CallFormat(("<|python_tag|>",), bare_openers=("{",)),  # Llama 3
}
_BETWEEN_CALLS = re.compile(r"(?:\[TOOL_CALLS]|</?tool_call>|<\|python_tag\|>|[\s\[\],;])*")
_NAME_THEN_ARGUMENTS = re.compile(r"([\w.-]+)(?:\[CALL_ID]\w+)?(?:\[ARGS])?(?=\{)")  # newer Mistral


@dataclass(frozen=True)
class ToolUse:
    """What one chat request allows."""

    names: frozenset[str]
    call_format: CallFormat
    several: bool
    grammar: str | None


def plan_tool_use(body: ChatBody, template: str) -> ToolUse | None:
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if isinstance(choice, Tool):
        functions = [each for each in functions if each.name == choice.function.name]
    if not functions:
        raise RequestError("tool_choice asks for a tool that is not among `tools`", "tool_choice")
    if body.response_format and body.response_format.type != "text":
        raise RequestError("With response_format, tool_choice must be 'none'", "tool_choice")

    names = frozenset(function.name for function in functions)
    several = body.parallel_tool_calls and not isinstance(choice, Tool)
    if choice != "auto":
        return ToolUse(names, FORCED, several, grammar.for_tool_calls(functions, several))
    if any(function.strict for function in functions):
        raise RequestError("A strict tool needs tool_choice 'required' or a named tool", "tools")
    for text, call_format in _FORMATS_BY_TEMPLATE_TEXT.items():
        if text in template:
            return ToolUse(names, call_format, several, None)
    raise RequestError(
        "tool_choice 'auto' needs a chat template in the Hermes/Qwen, Llama 3 or Mistral format; "
        "'required' and a named tool work with any model",
        "tool_choice",
    )


def template_inputs(
    conversation: Conversation, tools: Sequence[Tool], template: str
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Messages and variables for `template`. What it would drop is written into the messages."""
    messages = [message.for_template() for message in conversation.messages]
    described = [tool.model_dump(exclude_none=True) for tool in tools]
    variables = {
        "add_generation_prompt": (
            conversation.add_generation_prompt and not conversation.continue_final_message
        ),
        **conversation.chat_template_kwargs,
    }
    if "tool_calls" not in template:
        for message in messages:
            if calls := [call["function"] for call in message.pop("tool_calls", [])]:
                message["content"] += json.dumps(calls, ensure_ascii=False)
    if described and re.search(r"\btools\b", template):
        variables["tools"] = described
    elif described:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in described)
        messages[0]["content"] = (
            f"You can call these tools:\n{listing}\n"
            'To call them, answer [{"name": ..., "arguments": {...}}].\n\n'
            f"{messages[0]['content']}"
        )
    return messages, variables


class CallReader:
    """Splits one reply, as it streams, into content and calls.

    Text from an opener onwards is held to the end. If it then proves not to be whole calls of the
    request's tools, it is content after all: nothing that the model wrote is lost or mended.
    """

    def __init__(self, use: ToolUse) -> None:
        self.calls: list[dict[str, Any]] = []
        """In OpenAI's form, once the last text has been fed."""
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
        openers, bare_openers = self._use.call_format
        if self._at_start:
            if not self._held.strip():
                return ""
            self._at_start = False
            if self._held.lstrip().startswith(bare_openers):
                self._in_calls = True
                return ""
        starts = [start for opener in openers if (start := self._held.find(opener)) >= 0]
        self._in_calls = bool(starts)
        end = min(starts) if starts else find_partial_match(self._held, openers or [""])
        content, self._held = self._held[:end], self._held[end:]
        return content


def _parse_calls(text: str, names: frozenset[str]) -> list[dict[str, Any]]:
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
            function = {"name": name, "arguments": json.dumps(arguments, allow_nan=False)}
        except (ValueError, TypeError, KeyError, RecursionError):
            return []
        calls.append({"id": _new_call_id(), "type": "function", "function": function})
        position = _skip_markers(text, position)
    return calls


def _skip_markers(text: str, position: int) -> int:
    match = _BETWEEN_CALLS.match(text, position)
    return match.end() if match else position


def _new_call_id() -> str:
    """Nine letters and digits, which Mistral's templates insist on when the call comes back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
