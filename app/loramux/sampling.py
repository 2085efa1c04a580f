"""How a request's tokens are chosen, and when it stops."""

from typing import Annotated, Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    field_validator,
)

from loramux.errors import RequestError, explain

MAX_LOGPROBS = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class SamplingParams(BaseModel):
    """One request's sampling options. A bad value raises `RequestError`.

    `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty` default to the checkpoint's
    generation config. Logits pass through bias, penalties, temperature, min-p, top-k and top-p, in
    that order. Logprobs are from before these, unless the `logprobs_mode` setting says after.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: NonNegativeInt | None = None
    """The most tokens to generate; by default, until the context is full."""
    min_tokens: NonNegativeInt = 0
    """Stop tokens and stop strings do not end the output before this many tokens."""
    temperature: Annotated[float, Field(ge=0)] | None = None
    """0 is greedy."""
    top_k: Annotated[int, Field(ge=-1)] | None = None
    """0 and -1 keep every token."""
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    """Scales the logits of tokens in the prompt or the output."""
    presence_penalty: _Penalty = 0.0
    """Subtracted from the logits of tokens in the output."""
    frequency_penalty: _Penalty = 0.0
    """The same, once for each time that they appear."""
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[tuple[_StopString, ...], Field(max_length=MAX_STOP_STRINGS)] = ()
    """The text ends before the first of these."""
    stop_token_ids: tuple[NonNegativeInt, ...] = ()
    """Stop tokens besides the checkpoint's."""
    ignore_eos: bool = False
    """Run past the checkpoint's stop tokens."""
    logprobs: _LogprobCount | None = None
    """Report each generated token's logprob, and this many of the likeliest tokens."""
    prompt_logprobs: _LogprobCount | None = None
    """The same for the prompt's tokens."""
    prediction: str | tuple[NonNegativeInt, ...] = ()
    """The text or tokens that the output is expected to be close to. It only speeds it up."""

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise RequestError(*explain(error, SamplingParams.model_fields)) from None
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens is greater than max_tokens", "min_tokens")

    @field_validator("stop", mode="before")
    @classmethod
    def _accept_one_string(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value

    @field_validator("prediction", mode="before")
    @classmethod
    def _accept_none(cls, value: object) -> object:
        return () if value is None else value
