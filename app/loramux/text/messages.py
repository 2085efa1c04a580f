"""Chat messages as templates take them: dicts in transformers' layout, which follows OpenAI's."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from loramux.errors import RequestError

Message = dict[str, Any]

NO_PARAMETERS = {"type": "object", "properties": {}}
"""The schema of a tool that does not give one."""

TOOL_NAME = r"^[\w.-]{1,128}$"
SYSTEM_ROLES = ("system", "developer")

_MEDIA = re.compile("image|video|audio|file|document")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def read_messages(messages: Sequence[Any]) -> list[Message]:
    """Plain data without null fields, which is what transformers hands to a template."""
    read = []
    for given in map(_plain, messages):
        if not isinstance(given, dict):
            raise RequestError(f"A message is a dict, not a {type(given).__name__}", "messages")
        message = {name: value for name, value in given.items() if value is not None}
        _refuse_media(message.get("content"))
        # Clients and templates disagree on what to call the reasoning.
        if found := [message[name] for name in _REASONING_FIELDS if name in message]:
            message = {"thinking": found[0], **message, "reasoning_content": found[0]}
        read.append(message)
    return read


def parse_arguments(arguments: object) -> object:
    """OpenAI's APIs hold an earlier call's arguments as JSON text, and templates want the object.

    Text that is no object, as of a call that was cut off, must not spoil every later turn.
    """
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = json.loads(arguments or "{}")
    except ValueError:
        parsed = arguments
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return parsed or {} if isinstance(parsed, dict | None) else {"unparsed_arguments": arguments}


def tool_call(call_id: str, name: str, arguments: object) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def part_texts(message: Message) -> list[str] | None:
    """None unless the content is a list of text parts."""
    parts = message.get("content")
    if not isinstance(parts, list):
        return None
    texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
    return [str(text) for text in texts] if None not in texts else None


def whole_text(message: Message) -> str:
    texts = part_texts(message)
    return str(message.get("content", "")) if texts is None else "\n".join(texts)


def join_parts(message: Message) -> Message:
    return message if part_texts(message) is None else message | {"content": whole_text(message)}


def append_text(message: Message, text: str) -> Message:
    if texts := part_texts(message):
        *others, last = message["content"]
        return message | {"content": [*others, last | {"text": texts[-1] + text}]}
    return message | {"content": whole_text(message) + text}


def tools_in_system_message(messages: list[Message], tools: Sequence[Any]) -> list[Message]:
    """Phi-4-mini's template takes the tools as JSON text, in a field of the system message."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    text = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    return [messages[0] | {"tools": text}, *messages[1:]]


def fill_message(message: Message) -> Message:
    """The message with a default for each field that clients may leave out."""
    filled = {"content": "", **message}
    if isinstance(calls := message.get("tool_calls"), list):
        defaults = {"id": "", "type": "function"}
        filled["tool_calls"] = [_fill(call, defaults, {"arguments": {}}) for call in calls]
    return filled


def fill_tool(tool: Any) -> Any:
    return _fill(tool, {}, {"parameters": NO_PARAMETERS})


def fill_description(tool: Any) -> Any:
    return _fill(tool, {}, {"description": ""})


def _refuse_media(content: object) -> None:
    """Given such a part, a template drops it, prints it, or drops the whole message's text."""
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and _MEDIA.search(kind := str(part.get("type"))):
            raise RequestError(f"Only text parts are supported, not {kind!r:.100}", "messages")


def _fill(item: Any, defaults: Message, function_defaults: Message) -> Any:
    if not isinstance(item, dict) or not isinstance(function := item.get("function"), dict):
        return item
    missing = {name: value for name, value in function_defaults.items() if name not in function}
    return defaults | item | {"function": function | missing}


def _plain(value: Any) -> Any:
    """Python's callers may pass on the message objects that a client library gave them."""
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return {
            name: list(map(_plain, item)) if isinstance(item, list) else item
            for name, item in value.items()
        }
    return value
