"""The bodies of OpenAI's two generation routes. A field that is not here gets a 400."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from loramux.api.body import Body, Items, Reference, StopStrings, check_count
from loramux.gateway import limits
from loramux.sampling import MAX_LOGPROBS, SamplingParams

_Count = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False  # padding against traffic analysis; changes no output


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    content: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class GenerationBody(Body):
    """What both routes take. `SamplingParams` checks the ranges of its fields."""

    model: Reference | None = None
    n: int = Field(1, ge=1, le=limits.MAX_N)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] = {}
    seed: int | None = None
    stop: StopStrings | str | None = None
    stop_token_ids: Items[int] = Field([], max_length=limits.MAX_STOP_TOKENS)
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None

    return_token_ids: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    cache_salt: str = Field("", max_length=1024)
    deadline_s: Annotated[float, Field(gt=0, le=86_400)] | None = None

    # Taken and not used: these change no output.
    user: str = ""
    safety_identifier: str = ""
    metadata: dict[str, Any] = {}
    store: bool = False
    service_tier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    prompt_cache_options: dict[str, Any] = {}

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases(cls, biases: object) -> object:
        check_count(biases, limits.MAX_BIASED_TOKENS)
        return biases

    def sampling_params(self, **overrides: int | None) -> SamplingParams:
        given = {name: getattr(self, name, None) for name in SamplingParams.model_fields}
        values = given | overrides
        if values["stop"] == "":
            del values["stop"]
        return SamplingParams(
            **{name: value for name, value in values.items() if value is not None}
        )


class CompletionBody(GenerationBody):
    prompt: Items[StrictInt] | str | Items[str] | Items[Items[StrictInt]]
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: _Count | None = None
    add_special_tokens: bool = True
    best_of: int | None = None
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> list[Any]:
        """Each is text or token ids."""
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if single else list(self.prompt)

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _explain_prompt(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("must be text, token ids, or a list of one of those") from None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.best_of not in (None, self.n):
            raise ValueError("best_of is not supported, unless it equals n")
        if len(self.prompts) * self.n > limits.MAX_SEQUENCES:
            raise ValueError(f"A request has at most {limits.MAX_SEQUENCES} prompts times n")
        return self


class CalledFunction(BaseModel):
    name: str
    arguments: Any = {}

    @field_validator("arguments")
    @classmethod
    def _parse(cls, value: object) -> object:
        """OpenAI sends JSON text, and chat templates want the object."""
        try:
            return json.loads(value or "{}") if isinstance(value, str) else value
        except RecursionError:
            raise ValueError("nested too deeply") from None


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    # Clients send back whole replies, with fields of their own that no template reads.
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[dict[str, Any]] = ""
    tool_calls: Items[ToolCall] = []

    @field_validator("content")
    @classmethod
    def _join_parts(cls, content: str | list[dict[str, Any]]) -> str:
        if isinstance(content, str):
            return content
        for part in content:
            if part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise ValueError(f"only text parts are supported, not {part.get('type')!r:.100}")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, Any]:
        fields = self.model_dump(exclude=None if self.tool_calls else {"tool_calls"})
        return fields | {"role": "system" if self.role == "developer" else self.role}


class Function(Body):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class Conversation(Body):
    """The fields that go into a chat template."""

    messages: Items[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    tools: Items[Tool] = Field([], max_length=limits.MAX_TOOLS)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class ChatBody(GenerationBody, Conversation):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: _Count = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    modalities: Items[Literal["text"]] = []

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self
