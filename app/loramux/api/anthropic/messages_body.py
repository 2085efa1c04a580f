"""The body of a Messages request, and the `Conversation` that it means."""

from typing import Annotated, Any, Literal, NoReturn, Self

from pydantic import Field, field_validator, model_validator

from loramux.api.body import Body, Items, Reference, StopStrings
from loramux.api.history import History, Piece, function_tool, or_text
from loramux.api.job_body import JobBody
from loramux.errors import RequestError
from loramux.gateway import limits
from loramux.text.conversation import Conversation, Effort
from loramux.text.messages import TOOL_NAME

_EFFORTS_BY_BUDGET: dict[int, Effort] = {16_384: "high", 4096: "medium", 0: "low"}
"""The effort that stands for at least so many `budget_tokens`."""


class TextBlock(Piece):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, block: Any) -> Any:
        if isinstance(block, dict) and (kind := block.get("type")) != "text":
            raise ValueError(f"only text blocks are supported here, not {kind!r:.100}")
        return block

    def add_to(self, history: History, role: str) -> None:
        history.add_texts(role, [self.text])


def _text_block(text: str) -> object:
    return {"type": "text", "text": text}


Texts = Annotated[Items[TextBlock], or_text(list[TextBlock], _text_block)]


class ThinkingBlock(Piece):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""  # only Anthropic can read a redacted one

    def add_to(self, history: History, role: str) -> None:
        history.add_reasoning(self.thinking)


class ToolUseBlock(Piece):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}

    def add_to(self, history: History, role: str) -> None:
        history.add_call(self.id, self.name, self.input)


class ToolResultBlock(Piece):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = []
    is_error: bool = False

    def add_to(self, history: History, role: str) -> None:
        first, *rest = [block.text for block in self.content] or [""]
        if self.is_error and not first.lower().startswith("error"):  # no template has the flag
            first = f"Error: {first}"
        history.add_result(self.tool_use_id, [first, *rest])


AnyBlock = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class Turn(Piece):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Items[AnyBlock], or_text(list[AnyBlock], _text_block)]

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        for block in self.content:
            owner = "user" if block.type == "tool_result" else "assistant"
            if block.type != "text" and self.role != owner:
                raise ValueError(f"a {block.type} block belongs in a message of the {owner}")
        return self


class CustomTool(Body):
    type: Literal["custom"] = "custom"
    name: str = Field(pattern=TOOL_NAME)
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False
    eager_input_streaming: bool = False
    defer_loading: Literal[False] = False
    cache_control: dict[str, Any] = {}  # every prefix is cached

    @field_validator("type", mode="before")
    @classmethod
    def _check_type(cls, kind: object) -> object:
        if kind != "custom":
            raise ValueError(f"only tools that the client runs are supported, not {kind!r:.100}")
        return kind


class ToolChoice(Body):
    type: Literal["none", "auto", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the type tool and the field name go together")
        return self

    @property
    def mode(self) -> Literal["none", "auto", "required"]:
        return self.type if self.type in ("none", "auto") else "required"


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int = Field(4096, ge=0)
    display: Literal["summarized", "omitted"] | None = None  # it always comes in full


class OutputFormat(Body):
    type: Literal["json_schema"]
    content: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: OutputFormat | None = None


class Metadata(Piece):
    user_id: str | None = None


class PromptBody(Body):
    """What `count_tokens` takes: all that goes into the prompt."""

    model: Reference | None = None
    messages: Items[Turn] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    system: Texts = []
    tools: Items[CustomTool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: dict[str, Any] = {}

    # Taken and not used: these change no output.
    cache_control: dict[str, Any] = {}
    speed: str = ""

    def conversation(self) -> Conversation:
        history = History()
        if system := [block.text for block in self.system if block.text]:
            history.add_message("system", system)
        for turn in self.messages:
            for block in turn.content:
                block.add_to(history, turn.role)
        messages = history.messages()
        if not messages:
            raise RequestError("The messages hold no text", "messages")
        # An assistant's text at the end is the beginning of the answer.
        is_begun = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if is_begun and not messages[-1]["content"] and len(messages) > 1:
            messages, is_begun = messages[:-1], False
        choice, output_format = self.tool_choice, self.output_config.format or self.output_format
        return Conversation(
            messages=messages,
            continue_final_message=is_begun,
            tools=[function_tool(t.name, t.description, t.input_schema) for t in self.tools],
            strict_tools=frozenset(tool.name for tool in self.tools if tool.strict),
            tool_choice=choice.mode,
            allowed_tools=None if choice.name is None else frozenset([choice.name]),
            parallel_tool_calls=not (choice.disable_parallel_tool_use or choice.name),
            response_schema=output_format.content if output_format else None,
            reasoning_effort=self._effort(),
            template_variables=self.chat_template_kwargs,
        )

    def _effort(self) -> Effort | None:
        thinking, effort = self.thinking, self.output_config.effort
        if thinking and thinking.type == "disabled":
            return "none"
        if effort or not thinking:
            return effort
        budget = thinking.budget_tokens
        return next(each for least, each in _EFFORTS_BY_BUDGET.items() if budget >= least)


class MessagesBody(JobBody, PromptBody):
    max_tokens: int = Field(ge=0)
    stop_sequences: StopStrings = []
    metadata: Metadata = Metadata()
    thread: None = None

    # Taken and not used: these change no output.
    service_tier: str = ""
    inference_geo: str = ""

    @field_validator("thread", mode="before")
    @classmethod
    def _refuse_state(cls, _: object) -> NoReturn:
        raise ValueError("this server stores no threads, so send the whole history in `messages`")

    @property
    def end_user(self) -> str | None:
        return self.metadata.user_id

    @property
    def eager_tools(self) -> set[str]:
        """Those whose calls stream as they are written.

        Anthropic's clients complete a call's broken JSON by themselves, or raise. So a call that
        no grammar holds waits until it is whole, unless its tool says otherwise.
        """
        is_forced = self.tool_choice.mode == "required"
        return {
            tool.name
            for tool in self.tools
            if is_forced or tool.strict or tool.eager_input_streaming
        }
