"""What the scheduler tells every shard to do in one step, and what comes back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from loramux.results import TokenLogprobs
from loramux.sampling import SamplingParams

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class NewSequence:
    """A sequence takes a batch slot. The shards now keep its tokens, and add what they sample."""

    batch_slot: int
    token_ids: list[int]
    num_prompt_tokens: int
    params: SamplingParams
    """With the seed, the checkpoint's defaults and all stop tokens filled in."""
    prompt_embeddings: Tensor | None


class PageGrant(NamedTuple):
    """One write to a batch slot's block tables. The last table lists its recurrent state."""

    table: int
    batch_slot: int
    page_index: int
    page: int


class PageCopy(NamedTuple):
    """A recurrent state is saved or restored."""

    sources: tuple[int, ...]
    targets: tuple[int, ...]


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence to run: one for a decode, any number for a prefill."""

    adapter_slot: int
    batch_slot: int
    first_position: int
    num_tokens: int
    samples: bool
    """Whether it reaches the sequence's end, and so yields a token."""
    scores_prompt: bool
    long_rope: bool


@dataclass(frozen=True)
class StepPlan:
    new_sequences: list[NewSequence]
    page_grants: list[PageGrant]
    chunks: list[Chunk]
    """Ordered by adapter slot."""
    page_copies: list[PageCopy] = field(default_factory=list)
    """Made in order, before the chunks run."""


@dataclass(frozen=True)
class StepResult:
    token_ids: list[int]
    """One for each chunk that samples, in order. Negative where the logits allowed none."""
    logprobs: dict[int, TokenLogprobs]
    """By batch slot, for those who asked."""
    prompt_logprobs: dict[int, list[TokenLogprobs]]
    """By batch slot: the logprobs of the prompt tokens that follow each of the chunk's tokens."""
