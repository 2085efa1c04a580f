"""Calls, results and system messages, recast where a template would drop them or refuse them.

A history that the template can show is left as it is.
"""

import hashlib
import json
import re
from collections.abc import Iterator

from loramux.text.chat.events import Call
from loramux.text.chat.formats.fallback import FALLBACK
from loramux.text.chat.formats.interface import ChatFormat
from loramux.text.chat.traits import Traits
from loramux.text.messages import SYSTEM_ROLES, Message, append_text, whole_text


def fit_history(messages: list[Message], traits: Traits) -> list[Message]:
    loses_text = not traits.shows_text_with_calls and any(map(_has_text_and_calls, messages))
    shows_calls, shows_results = traits.shows_calls, traits.shows_results
    if shows_calls and loses_text and not traits.shows_text_before_calls:
        shows_calls = shows_results = False  # such a template takes results only after its calls

    if not shows_calls:
        messages = [_calls_as_text(each, traits.chat_format or FALLBACK) for each in messages]
    else:
        if not traits.takes_any_call_id:
            messages = list(map(_with_short_ids, messages))
        if loses_text:
            messages = list(_text_before_calls(messages))
        if not traits.shows_several_calls:
            messages = list(_one_call_a_turn(messages))
    return messages if shows_results else _results_from_the_user(messages)


def fit_system_messages(messages: list[Message], traits: Traits) -> list[Message]:
    """Those at the start become one. A later one becomes the user's text."""
    if not traits.takes_one_system_message:
        return messages
    recast: list[Message] = []
    follows_system = False
    for message in messages:
        is_system, last_role = message["role"] in SYSTEM_ROLES, recast[-1]["role"] if recast else ""
        if is_system and last_role not in ("", *SYSTEM_ROLES):
            message = message | {"role": "user"}
        is_same_turn = last_role == message["role"] or (is_system and last_role in SYSTEM_ROLES)
        if is_same_turn and (is_system or follows_system):
            recast[-1] = append_text(recast[-1], "\n\n" + whole_text(message))
        else:
            recast.append(message)
        follows_system = is_system
    return recast


def _has_text_and_calls(message: Message) -> bool:
    return "tool_calls" in message and bool(whole_text(message).strip())


def _without(message: Message, field: str) -> Message:
    return {name: value for name, value in message.items() if name != field}


def _calls_as_text(message: Message, chat_format: ChatFormat) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        Call(function["name"], json.dumps(function.get("arguments", {}), ensure_ascii=False))
        for function in (call["function"] for call in message["tool_calls"])
    ]
    return append_text(_without(message, "tool_calls"), chat_format.write_calls(calls))


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates take nine letters and digits, and other providers' ids are longer."""

    def shorten(call_id: object) -> str:
        if re.fullmatch(r"[a-zA-Z0-9]{9}", str(call_id)):
            return str(call_id)
        return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": shorten(message.get("tool_call_id"))}
    if "tool_calls" in message:
        calls = [call | {"id": shorten(call.get("id"))} for call in message["tool_calls"]]
        return message | {"tool_calls": calls}
    return message


def _text_before_calls(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        if _has_text_and_calls(message):
            yield {"role": message["role"], "content": message["content"]}
            yield _without(message, "content")  # the reasoning stays with the calls
        else:
            yield message


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call is followed by its result: the one with its id, or else the next in order."""
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            yield message
            continue
        results = []
        while position < len(messages) and messages[position]["role"] == "tool":
            results.append(messages[position])
            position += 1
        by_id = {str(each.get("tool_call_id")): each for each in results}
        has_ids = len(by_id) == len(results) and by_id.keys() <= {each.get("id") for each in calls}
        in_order = iter([] if has_ids else results)
        for index, call in enumerate(calls):
            yield ({"role": message["role"]} if index else message) | {"tool_calls": [call]}
            if result := by_id.pop(call.get("id"), None) if has_ids else next(in_order, None):
                yield result
        yield from in_order


def _results_from_the_user(messages: list[Message]) -> list[Message]:
    """Results in a row, and what the user says next, make one turn: roles must often alternate."""
    recast: list[Message] = []
    turn: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            turn.append(f"<tool_response>\n{whole_text(message)}\n</tool_response>")
            continue
        if turn and message["role"] == "user":
            message = message | {"content": "\n".join([*turn, whole_text(message)])}
        elif turn:
            recast.append({"role": "user", "content": "\n".join(turn)})
        turn = []
        recast.append(message)
    return [*recast, {"role": "user", "content": "\n".join(turn)}] if turn else recast
