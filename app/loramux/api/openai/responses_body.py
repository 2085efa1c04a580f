"""The body of a Responses request, and the `Conversation` that it means."""

from typing import Annotated, Any, Literal, NoReturn

from pydantic import BeforeValidator, Field, field_validator, model_validator

from loramux.api.body import Body, Items
from loramux.api.history import History, Piece, function_tool, or_text
from loramux.api.openai.bodies import OpenAIBody
from loramux.errors import RequestError
from loramux.gateway import limits
from loramux.text.conversation import Conversation, Effort, Verbosity
from loramux.text.messages import TOOL_NAME, parse_arguments
from loramux.text.schemas import Schema

_STATELESS = "this server stores no responses, so send the whole history in `input`"


class TextPart(Piece):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, part: Any) -> Any:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "refusal":
            return {"type": "text", "text": part.get("refusal")}
        if isinstance(kind, str) and not kind.endswith("text"):
            raise ValueError(f"only text parts are supported, not {kind!r:.100}")
        return part


Parts = Annotated[
    Items[TextPart], or_text(list[TextPart], lambda text: {"type": "text", "text": text})
]


def _texts(parts: list[TextPart]) -> list[str]:
    return [part.text for part in parts]


class MessageItem(Piece):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts = []

    def add_to(self, history: History) -> None:
        if self.role == "assistant":  # one turn with its reasoning and its calls
            history.add_texts(self.role, _texts(self.content))
        else:
            history.add_message(self.role, _texts(self.content))


class ReasoningItem(Piece):
    type: Literal["reasoning"]
    content: Parts = []
    summary: Parts = []

    def add_to(self, history: History) -> None:
        for text in _texts(self.content or self.summary):
            history.add_reasoning(text)


class CallItem(Piece):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: Annotated[Any, BeforeValidator(parse_arguments)] = {}

    def add_to(self, history: History) -> None:
        history.add_call(self.call_id, self.name, self.arguments)


class ResultItem(Piece):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: Parts

    def add_to(self, history: History) -> None:
        history.add_result(self.call_id, _texts(self.output))


def _with_type(item: object) -> object:
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
    if kind == "item_reference":
        raise ValueError(f"an item_reference cannot be followed: {_STATELESS}")
    return item | {"type": kind}


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


class FunctionChoice(Body):
    type: Literal["function"]
    name: str = Field(pattern=TOOL_NAME)

    @field_validator("type", mode="before")
    @classmethod
    def _check_type(cls, kind: object) -> object:
        if kind != "function":
            raise ValueError(f"only function tools are supported, not {kind!r:.100}")
        return kind


class FunctionTool(FunctionChoice):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: Literal[False] = False


class AllowedFunctions(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[FunctionChoice] = Field(min_length=1, max_length=limits.MAX_TOOLS)


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    name: str = ""
    description: str = ""
    content: dict[str, Any] = Field(alias="schema")
    strict: bool = False  # the schema is always enforced


class TextSettings(Body):
    format: PlainFormat | SchemaFormat = Field(
        default=PlainFormat(type="text"), discriminator="type"
    )
    verbosity: Verbosity | None = None

    @property
    def response_schema(self) -> Schema | None:
        if isinstance(self.format, SchemaFormat):
            return self.format.content
        return {"type": "object"} if self.format.type == "json_object" else None


class ReasoningSettings(Body):
    effort: Effort | None = None
    # A summary repeats the whole reasoning, for clients that show nothing else.
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto"] | None = None  # the template decides what the model sees again


class ResponsesBody(OpenAIBody):
    input: Annotated[
        Items[Item],
        Field(min_length=1, max_length=limits.MAX_MESSAGES),
        or_text(list[Item], lambda text: {"role": "user", "content": text}),
    ]
    instructions: str | None = None
    tools: Items[FunctionTool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice | AllowedFunctions = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    chat_template_kwargs: dict[str, Any] = {}

    # Taken at the values that ask for nothing.
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    include: Items[str] = []
    previous_response_id: None = None
    stored_conversation: None = Field(None, alias="conversation")

    # Taken and not used: these change no output.
    max_tool_calls: int | None = None  # of the tools that OpenAI hosts
    stream_options: dict[str, Any] = {}
    client_metadata: dict[str, Any] = {}

    @field_validator("previous_response_id", "stored_conversation", mode="before")
    @classmethod
    def _refuse_state(cls, _: object) -> NoReturn:
        raise ValueError(_STATELESS)

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, names: list[str]) -> list[str]:
        if "message.output_text.logprobs" in names:
            raise ValueError(
                "message.output_text.logprobs is not supported; Chat Completions has them"
            )
        return names

    def conversation(self) -> Conversation:
        history = History()
        if self.instructions:
            history.add_message("system", [self.instructions])
        for item in self.input:
            item.add_to(history)
        if not (messages := history.messages()):
            raise RequestError("The input holds no text", "input")
        mode, allowed = self._choose_tools()
        is_one_call = isinstance(self.tool_choice, FunctionChoice)
        return Conversation(
            messages=messages,
            tools=[function_tool(t.name, t.description, t.parameters) for t in self.tools],
            strict_tools=frozenset(tool.name for tool in self.tools if tool.strict),
            tool_choice=mode,
            allowed_tools=frozenset(each.name for each in allowed) or None,
            parallel_tool_calls=self.parallel_tool_calls and not is_one_call,
            response_schema=self.text.response_schema,
            reasoning_effort=self.reasoning.effort,
            verbosity=self.text.verbosity,
            template_variables=self.chat_template_kwargs,
        )

    def _choose_tools(self) -> tuple[Literal["none", "auto", "required"], list[FunctionChoice]]:
        match choice := self.tool_choice:
            case FunctionChoice():
                return "required", [choice]
            case AllowedFunctions():
                return choice.mode, choice.tools
            case _:
                return choice, []
