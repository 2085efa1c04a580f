"""What generation gives back, in process and through a Ray handle alike."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length", "abort"]
"""Only a pause gives `abort`."""


class TokenLogprobs(NamedTuple):
    """One token's logprob, and the likeliest tokens at its position, likeliest first."""

    logprob: float
    top: dict[int, float]


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One prompt's output, or in a stream, the part of it that is new."""

    text: str
    token_ids: list[int]
    """The generated tokens, a final stop token included."""
    finish_reason: FinishReason | None
    """None in a stream's chunks before the last."""
    logprobs: list[float] | None = None
    """The logprob of each of `token_ids`, if `SamplingParams.logprobs` asked."""
    top_logprobs: list[dict[int, float]] | None = None
    """The likeliest tokens at each position, if `SamplingParams.logprobs` asked."""
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    """One entry for each prompt token, if asked. The first is None: nothing predicts it."""
    adapter_version: str | None = None
    """The version of the adapter that answered; None for the base model."""
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    """How many prompt tokens came from the prefix cache."""
    num_accepted_drafts: int = 0
    """How many tokens so far were guessed, and so took no step of their own."""
    num_rejected_drafts: int = 0


@dataclass(frozen=True, kw_only=True)
class Classification:
    """A classifier's verdict on one prompt. A reward model has one label."""

    logits: list[float]
    probs: list[float]
    """A softmax; a sigmoid for one label or `multi_label_classification`; for `regression`, the
    logits again."""
    label: str
    """That of the highest logit."""
    adapter_version: str | None = None
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class TextEmbedding:
    vector: list[float]
    """Of length 1."""
    adapter_version: str | None = None
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
