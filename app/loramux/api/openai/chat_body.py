"""The body of a Chat Completions request, and the `Conversation` that it means."""

import dataclasses
import json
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
from loramux.api.openai.bodies import GenerationBody, LogprobCount
from loramux.gateway import limits
from loramux.sampling import SamplingParams
from loramux.text.conversation import Conversation, Effort
from loramux.text.messages import NO_PARAMETERS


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
        """OpenAI sends JSON text, and chat templates want the object."""
        try:
            return json.loads(value or "{}") if isinstance(value, str) else value
        except ValueError:  # a call that was cut off must not spoil every later turn
            return {"unparsed_arguments": value}
        except RecursionError:
            raise ValueError("nested too deeply") from None


class ToolCall(_Ordered):
    model_config = ConfigDict(extra="ignore")

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Ordered):
    # Clients send back whole replies, with fields such as `name` that some templates read.
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[dict[str, Any]] = ""
    tool_calls: Items[ToolCall] = []

    @field_validator("content")
    @classmethod
    def _check_parts(cls, content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
        for part in [] if isinstance(content, str) else content:
            if part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise ValueError(f"only text parts are supported, not {part.get('type')!r:.100}")
        return content

    def as_sent(self) -> dict[str, Any]:
        sent = super().as_sent()
        if not self.tool_calls:  # templates take the mere field for a call
            sent.pop("tool_calls", None)
        return sent


class Function(_Ordered):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool | None = None

    def as_sent(self) -> dict[str, Any]:
        """`strict` is for the server, and no model was trained to read it."""
        return {name: value for name, value in super().as_sent().items() if name != "strict"}


class Tool(_Ordered):
    type: Literal["function"]
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Items[Tool] = Field(min_length=1, max_length=limits.MAX_TOOLS)


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class TemplateFields(Body):
    """The fields that go into a chat template."""

    messages: Items[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    tools: Items[Tool] = Field([], max_length=limits.MAX_TOOLS)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None

    def conversation(self) -> Conversation:
        return Conversation(
            messages=[message.as_sent() for message in self.messages],
            tools=[tool.as_sent() for tool in self.tools],
            strict_tools=frozenset(
                each.function.name for each in self.tools if each.function.strict
            ),
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_variables=self.chat_template_kwargs,
        )


class ChatBody(GenerationBody, TemplateFields):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    modalities: Items[Literal["text"]] = []

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def conversation(self) -> Conversation:
        choice, allowed = self._choose_tools()
        return dataclasses.replace(
            super().conversation(),
            tool_choice=choice,
            allowed_tools=frozenset(each.function.name for each in allowed) if allowed else None,
            parallel_tool_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, Tool),
            response_schema=self.response_schema,
        )

    def _choose_tools(self) -> tuple[Literal["none", "auto", "required"], list[Tool]]:
        """The mode, and the tools that it is limited to, if any."""
        choice = self.tool_choice
        if isinstance(choice, Tool):
            return "required", [choice]
        if isinstance(choice, AllowedToolsChoice):
            return choice.allowed_tools.mode, choice.allowed_tools.tools
        return choice, []

    def chat_params(self) -> SamplingParams:
        limit = self.max_completion_tokens
        return self.sampling_params(
            max_tokens=self.max_tokens if limit is None else limit,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
