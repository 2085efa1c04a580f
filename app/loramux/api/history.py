"""From a flat list of texts, thoughts, calls and results to the messages that templates take.

Responses and Anthropic Messages both send a history in such pieces. It becomes the very messages
that Chat Completions sends for the same chat, so all three have the same prompt.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic import BeforeValidator, ConfigDict

from loramux.api.body import Body
from loramux.text.messages import Message, tool_call


class Piece(Body):
    """Clients send back what they got, with ids, statuses and notes that no template reads."""

    model_config = ConfigDict(extra="ignore")


def or_text(listed: Any, as_piece: Callable[[str], object]) -> BeforeValidator:
    """Let a string stand for a list of one piece.

    With a union, pydantic would answer each fault in the list with "should be a valid string".
    """
    return BeforeValidator(
        lambda value: [as_piece(value)] if isinstance(value, str) else value,
        json_schema_input_type=str | listed,
    )


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    answered_call_id: str | None = None

    def message(self) -> Message:
        message: Message = {"role": self.role}
        if self.answered_call_id is not None:
            message["tool_call_id"] = self.answered_call_id
        if len(self.texts) > 1:
            message["content"] = [{"type": "text", "text": text} for text in self.texts]
        elif self.texts or not self.calls:
            message["content"] = "".join(self.texts)
        if self.thoughts:
            message["reasoning_content"] = "\n\n".join(self.thoughts)
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class History:
    """A piece joins the last message if that has its role, apart from a message or a result."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def messages(self) -> list[Message]:
        return [turn.message() for turn in self._turns]

    def add_message(self, role: str, texts: list[str]) -> None:
        self._turns.append(_Turn(role, texts))

    def add_result(self, call_id: str, texts: list[str]) -> None:
        self._turns.append(_Turn("tool", texts, answered_call_id=call_id))

    def add_texts(self, role: str, texts: list[str]) -> None:
        self._turn(role).texts += texts

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        self._turn("assistant").calls.append(tool_call(call_id, name, arguments))

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None
) -> dict[str, Any]:
    fields = {"name": name, "description": description, "parameters": parameters}
    given = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": given}
