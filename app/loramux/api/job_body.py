"""The fields that the generating routes of several dialects share."""

from contextlib import AbstractAsyncContextManager
from typing import Annotated, Literal

from pydantic import Field, field_validator

from loramux.api.body import Body, Items, Reference, StopStrings, check_count
from loramux.api.caller import Caller
from loramux.gateway import limits
from loramux.gateway.job import Job, Model
from loramux.sampling import SamplingParams

CacheSalt = Annotated[str, Field(max_length=1024)]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Truncation = Annotated[int, Field(ge=1)] | Literal[-1]
RequestId = Annotated[str, Field(pattern=r"^[ -~]{0,256}$")]


class SamplingFields(Body):
    """`SamplingParams` checks their ranges."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    def sampling_params(self, **overrides: object) -> SamplingParams:
        """From the body's fields of the same names."""
        given = {name: getattr(self, name, None) for name in SamplingParams.model_fields}
        values = given | overrides
        if values["stop"] == "":
            del values["stop"]
        return SamplingParams(
            **{name: value for name, value in values.items() if value is not None}
        )


class SequenceFields(SamplingFields):
    """The rest of vLLM's sampling parameters, for the routes that it has too."""

    n: int = Field(1, ge=1, le=limits.MAX_N)
    max_tokens: int | None = None
    min_tokens: int | None = None
    logit_bias: dict[str, float] = {}
    stop: StopStrings | str | None = None
    stop_token_ids: Items[int] = Field([], max_length=limits.MAX_STOP_TOKENS)
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases(cls, biases: object) -> object:
        check_count(biases, limits.MAX_BIASED_TOKENS)
        return biases


def check_num_sequences(count: int) -> None:
    if count > limits.MAX_SEQUENCES:
        raise ValueError(f"A request has at most {limits.MAX_SEQUENCES} prompts times n")


class JobBody(SamplingFields):
    model: Reference | None = None
    stream: bool = False
    cache_salt: CacheSalt = ""
    deadline_s: Annotated[float, Field(gt=0, le=86_400)] | None = None
    priority: Priority = 0

    @property
    def end_user(self) -> str | None:
        """One user stays on one side of a split."""
        return None

    def open(self, call: Caller) -> AbstractAsyncContextManager[Model]:
        """The model that this request is for."""
        return call.open(self.model, self.deadline_s, user=self.end_user)

    def job(self, params: SamplingParams) -> Job:
        """All of it but the prompts and the grammar."""
        return Job(
            params=params,
            cache_salt=self.cache_salt,
            deadline_s=self.deadline_s,
            priority=self.priority,
        )
