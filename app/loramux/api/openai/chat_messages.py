"""Chat Completions' messages and tools, whose layout chat templates take nearly as it is."""

from typing import Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    field_validator,
    model_validator,
)

from loramux.api.body import Body, Items
from loramux.text.messages import NO_PARAMETERS, TOOL_NAME, parse_arguments, tool_call


class _Ordered(Body):
    """An object that templates may print whole, so that its fields' order is in the prompt."""

    _order: tuple[str, ...] = PrivateAttr(())

    @model_validator(mode="wrap")
    @classmethod
    def _note_order(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        validated = validate(values)
        if isinstance(values, dict):
            validated._order = tuple(name for name in values if values[name] is not None)
        return validated

    def as_sent(self) -> dict[str, Any]:
        """The fields that the client gave, in its order."""
        fields = dict(self)
        sent = {name: fields[name] for name in self._order if name in fields}
        return {name: _as_sent(value) for name, value in sent.items()}


def _as_sent(value: object) -> object:
    if isinstance(value, list):
        return [item.as_sent() if isinstance(item, _Ordered) else item for item in value]
    return value.as_sent() if isinstance(value, _Ordered) else value


class CalledFunction(_Ordered):
    model_config = ConfigDict(extra="ignore")

    name: str
    arguments: Any = {}

    @field_validator("arguments")
    @classmethod
    def _parse(cls, value: object) -> object:
        return parse_arguments(value)


class ToolCall(_Ordered):
    model_config = ConfigDict(extra="ignore")

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Ordered):
    # Clients send back whole replies, with fields such as `name` that some templates read.
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[dict[str, Any]] = ""
    tool_calls: Items[ToolCall] = []
    function_call: CalledFunction | None = None
    refusal: str = ""

    @field_validator("content")
    @classmethod
    def _check_parts(cls, content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
        return content if isinstance(content, str) else list(map(_as_text_part, content))

    def as_sent(self) -> dict[str, Any]:
        sent = super().as_sent()
        if not self.tool_calls:  # templates take the mere field for a call
            sent.pop("tool_calls", None)
        if self.refusal and not self.content:
            sent["content"] = self.refusal
        return sent


def _as_text_part(part: dict[str, Any]) -> dict[str, Any]:
    if part.get("type") == "refusal":
        part = {"type": "text", "text": part.get("refusal")}
    if part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise ValueError(f"only text parts are supported, not {part.get('type')!r:.100}")
    return part


def for_template(messages: list[Message]) -> list[dict[str, Any]]:
    """As they were sent, but with the older `function_call` and its result in today's form."""
    sent, call_id = [message.as_sent() for message in messages], ""
    for index, (message, fields) in enumerate(zip(messages, sent, strict=True)):
        if (function := message.function_call) and not message.tool_calls:
            call_id = f"call{index:05}"
            del fields["function_call"]
            fields["tool_calls"] = [tool_call(call_id, function.name, function.arguments)]
        elif message.role == "function":
            fields.update(role="tool", tool_call_id=call_id)
    return sent


class Function(_Ordered):
    name: str = Field(pattern=TOOL_NAME)
    description: str | None = None
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool | None = None

    def as_sent(self) -> dict[str, Any]:
        """`strict` is for the server, and no model was trained to read it."""
        return {name: value for name, value in super().as_sent().items() if name != "strict"}


class Tool(_Ordered):
    type: Literal["function"]
    function: Function
