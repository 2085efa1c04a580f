"""The fields that OpenAI's generation routes share. A field that a body lacks gets a 400."""

from contextlib import AbstractAsyncContextManager
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from loramux.api.body import Body, Items, Reference, StopStrings, check_count
from loramux.api.caller import Caller
from loramux.errors import RequestError
from loramux.gateway import limits
from loramux.gateway.job import Job, Model
from loramux.sampling import MAX_LOGPROBS, SamplingParams
from loramux.text.grammar import Schema
from loramux.text.transcript import TextOptions

LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # padding against traffic analysis; changes no output


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    content: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    content: dict[str, Any] | None = Field(None, alias="schema")  # LoRAX's place for it

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        if self.content is not None and self.type != "json_object":
            raise ValueError("schema goes with the type json_object, or else inside json_schema")
        return self


class PredictedText(Body):
    type: Literal["text"]
    text: str


class Prediction(Body):
    type: Literal["content"]
    content: Items[PredictedText] | str

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class GenerationBody(Body):
    """What both routes take. `SamplingParams` checks the ranges of its fields."""

    model: Reference | None = None
    lora_path: Reference | None = None  # SGLang's field for an adapter's name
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
    prediction: Prediction | None = None

    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    cache_salt: str = Field("", max_length=1024)
    deadline_s: Annotated[float, Field(gt=0, le=86_400)] | None = None
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    request_id: Annotated[str, Field(pattern=r"^[ -~]{0,256}$")] | None = None
    user: str = ""  # keeps one user on one side of a split
    safety_identifier: str = ""  # OpenAI's newer name for it

    # Taken and not used: these change no output.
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

    @property
    def response_schema(self) -> Schema | None:
        if self.response_format is None or self.response_format.type == "text":
            return None
        given = self.response_format.json_schema or self.response_format
        return {"type": "object"} if given.content is None else given.content

    def open(self, call: Caller) -> AbstractAsyncContextManager[Model]:
        """The model that this request is for."""
        if self.lora_path:
            settings = call.gateway.settings
            of_the_base = (None, "", "default", settings.base_name, settings.model)
            if self.model not in (self.lora_path, *of_the_base):
                raise RequestError("model and lora_path name different adapters", "lora_path")
        user = self.user or self.safety_identifier
        return call.open(self.lora_path or self.model, self.deadline_s, self.request_id, user)

    def job(self, params: SamplingParams) -> Job:
        """All of it but the prompts and the grammar."""
        return Job(
            params=params,
            n=self.n,
            cache_salt=self.cache_salt,
            deadline_s=self.deadline_s,
            priority=self.priority,
            max_prompt_tokens=self.truncate_prompt_tokens,
            text=TextOptions(
                skip_special_tokens=self.skip_special_tokens,
                keep_stop_string=self.include_stop_str_in_output,
            ),
        )

    def sampling_params(self, **overrides: int | None) -> SamplingParams:
        given = {name: getattr(self, name, None) for name in SamplingParams.model_fields}
        values = given | overrides | {"prediction": self.prediction and self.prediction.text}
        if values["stop"] == "":
            del values["stop"]
        return SamplingParams(
            **{name: value for name, value in values.items() if value is not None}
        )
