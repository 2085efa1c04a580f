"""The fields that OpenAI's generation routes share. A field that a body lacks gets a 400."""

import dataclasses
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from loramux.api.body import Body, Items, Reference
from loramux.api.caller import Caller
from loramux.api.job_body import JobBody, RequestId, SequenceFields, Truncation
from loramux.errors import RequestError
from loramux.gateway.job import Job, Model
from loramux.sampling import MAX_LOGPROBS, SamplingParams
from loramux.text.schemas import Schema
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


class PredictedOutput(Body):
    type: Literal["content"]
    content: Items[PredictedText] | str

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class OpenAIBody(JobBody):
    """What all three of OpenAI's routes take."""

    user: str = ""
    safety_identifier: str = ""  # OpenAI's newer name for it

    # Taken and not used: these change no output.
    metadata: dict[str, Any] = {}
    store: bool = False
    service_tier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    prompt_cache_options: dict[str, Any] = {}

    @property
    def end_user(self) -> str | None:
        return self.user or self.safety_identifier


class GenerationBody(OpenAIBody, SequenceFields):
    """What Completions and Chat Completions take."""

    lora_path: Reference | None = None  # SGLang's field for an adapter's name
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None

    prediction: PredictedOutput | None = None

    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: Truncation | None = None
    request_id: RequestId | None = None

    @property
    def response_schema(self) -> Schema | None:
        if self.response_format is None or self.response_format.type == "text":
            return None
        given = self.response_format.json_schema or self.response_format
        return {"type": "object"} if given.content is None else given.content

    def open(self, call: Caller) -> AbstractAsyncContextManager[Model]:
        if self.lora_path:
            settings = call.gateway.settings
            of_the_base = (None, "", "default", settings.base_name, settings.model)
            if self.model not in (self.lora_path, *of_the_base):
                raise RequestError("model and lora_path name different adapters", "lora_path")
        name = self.lora_path or self.model
        return call.open(name, self.deadline_s, self.request_id, self.end_user)

    def job(self, params: SamplingParams) -> Job:
        return dataclasses.replace(
            super().job(params),
            n=self.n,
            max_prompt_tokens=self.truncate_prompt_tokens,
            text=TextOptions(
                skip_special_tokens=self.skip_special_tokens,
                keep_stop_string=self.include_stop_str_in_output,
            ),
        )

    def sampling_params(self, **overrides: object) -> SamplingParams:
        prediction = self.prediction and self.prediction.text
        return super().sampling_params(prediction=prediction, **overrides)
