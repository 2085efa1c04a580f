"""What a chat template does with tools, calls, results and thinking.

A template's text says little: it may name `tools` and never print them. So it is given sample
chats made of marker values, and its traits are which of the markers come out.
"""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import jinja2

from loramux.errors import RequestError
from loramux.text import chat_template
from loramux.text.chat.formats import recognise_format
from loramux.text.chat.formats.fallback import FALLBACK
from loramux.text.chat.formats.interface import ChatFormat
from loramux.text.chat.thinking import THOUGHTS, Thought
from loramux.text.conversation import EFFORTS
from loramux.text.messages import Message, tool_call, tools_in_system_message

SpecialTokens = tuple[tuple[str, str], ...]

_TOOL, _VALUE, _OTHER_VALUE, _TEXT, _RESULT, _THOUGHT = (f"marker{each}x" for each in range(6))
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}}
_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": _TOOL, "parameters": _PARAMETERS}}
]
_ASK = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "Answer"}
_USUAL_EFFORTS = ("low", "medium", "high")
_SAY = {"role": "assistant", "content": _TEXT}


@dataclass(frozen=True, kw_only=True)
class Traits:
    chat_format: ChatFormat | None
    """None if the template asks for calls in a format that is not read here."""
    tools_from: Literal["variable", "system_message"] | None
    shows_calls: bool
    shows_several_calls: bool
    shows_text_with_calls: bool
    shows_text_before_calls: bool
    """As a message of its own, which makes two of the assistant's in a row."""
    shows_results: bool
    takes_one_system_message: bool
    """It shows one at the start, and drops or refuses any other."""
    takes_any_call_id: bool
    thought: Thought | None
    efforts: tuple[str, ...]
    """The values of `reasoning_effort` that it takes."""


@functools.lru_cache(maxsize=1024)
def find_traits(template: str, special_tokens: SpecialTokens, trusted: bool) -> Traits:
    probe = functools.partial(_probe, template, special_tokens)
    try:
        return probe() if trusted else chat_template.call_untrusted(probe)
    except jinja2.TemplateError as error:
        raise RequestError(f"The chat template failed: {error}", "messages") from None


def _probe(template: str, special_tokens: SpecialTokens) -> Traits:
    def render(*messages: Message, **variables: Any) -> str:
        """Empty if the template refuses."""
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        variables = {**dict(special_tokens), **defaults, **variables}
        try:
            return chat_template.render(template, list(messages), variables, continued=False)
        except jinja2.TemplateError:
            return ""

    def render_turn(*messages: Message) -> str:
        return render(_ASK, *messages, _ANSWER, _ASK, tools=_TOOLS)

    by_variable = render(_ASK, tools=_TOOLS)
    by_message = render(*tools_in_system_message([_ASK], _TOOLS))
    tools_from: Literal["variable", "system_message"] | None = (
        "variable" if _TOOL in by_variable else "system_message" if _TOOL in by_message else None
    )
    calling, result = _exchange("call00001", _VALUE)
    other, other_result = _exchange("call00002", _OTHER_VALUE)
    both = calling | {"tool_calls": calling["tool_calls"] + other["tool_calls"]}
    with_call = render_turn(calling, result)
    shows_calls = _VALUE in with_call
    with_two = render_turn(both, result, other_result)

    system = _SAY | {"role": "system"}
    with_later_system = render(_ASK, _ANSWER, system, _ASK)

    thinking = {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}
    about_thinking = [
        render(_ASK, _SAY | thinking, add_generation_prompt=False),
        *(render(_ASK, enable_thinking=each, thinking=each) for each in (True, False)),
    ]

    def knows(thought: Thought) -> bool:
        """It writes the markers, or takes what is between them out of earlier answers."""
        earlier = render_turn(_SAY | {"content": _THOUGHT.join(thought) + _TEXT})
        is_removed = _TEXT in earlier and _THOUGHT not in earlier
        return is_removed or any(thought.opener in each for each in about_thinking)

    # gpt-oss's template prints whatever it is given, and its model knows three levels.
    prints_effort = _VALUE in render(_ASK, reasoning_effort=_VALUE)
    efforts = _USUAL_EFFORTS if prints_effort else EFFORTS

    # A sign may lie in a branch that no sample takes, so the template's own text has the last word.
    chat_format = recognise_format(by_variable + by_message + with_call)
    chat_format = chat_format or recognise_format(template)
    return Traits(
        chat_format=chat_format or (None if tools_from else FALLBACK),
        tools_from=tools_from,
        shows_calls=shows_calls,
        shows_several_calls=_VALUE in with_two and _OTHER_VALUE in with_two,
        shows_text_with_calls=_TEXT in render_turn(calling | _SAY, result),
        shows_text_before_calls=_TEXT in render_turn(_SAY, calling, result),
        shows_results=_RESULT in (with_call if shows_calls else render_turn(_SAY, result)),
        takes_one_system_message=_TEXT in render(system, _ASK) and _TEXT not in with_later_system,
        takes_any_call_id=not shows_calls or bool(render_turn(*_exchange("call_1", _VALUE))),
        thought=next(filter(knows, THOUGHTS), None),
        efforts=tuple(each for each in efforts if render(_ASK, reasoning_effort=each)),
    )


def _exchange(call_id: str, value: str) -> tuple[Message, Message]:
    return (
        {"role": "assistant", "tool_calls": [tool_call(call_id, "f", {"key": value})]},
        {"role": "tool", "tool_call_id": call_id, "content": _RESULT},
    )
