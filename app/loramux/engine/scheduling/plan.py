"""What the scheduler tells every shard to do in one step, and what comes back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from loramux.engine.messages import Readout
from loramux.results import TokenLogprobs
from loramux.sampling import SamplingParams

if TYPE_CHECKING:
    from torch import Tensor

    from loramux_kernels.tiles import Ints


@dataclass(frozen=True)
class NewSequence:
    """A sequence takes a batch slot. The shards now keep its tokens, and add what they sample."""

    batch_slot: int
    token_ids: list[int]
    num_prompt_tokens: int
    params: SamplingParams
    """With the seed, the checkpoint's defaults and all stop tokens filled in."""
    prompt_embeddings: Tensor | None
    readout: Readout | None


PageGrant = tuple[int, int, int, int]
"""One write to the block tables: the table, the batch slot, the index, and the page to put there.

The last table lists recurrent states. A long prompt has thousands of these, and the garbage
collector would track named tuples.
"""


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


class Draft(NamedTuple):
    """What speculation adds to one chunk. `drafting/speculator.py` has the scheme."""

    chunk: int
    """Its index in the plan."""
    num_drafts: int
    """That many of the chunk's last tokens are guesses. Each is a row that samples too."""
    follows_drafts: bool
    """Whether the device must move it on, by as many drafts as it accepted in the step before."""
    guess: list[int]
    """From the position after the chunk's first. Empty if Medusa heads left one on the device."""
    heads_slot: int
    """The adapter slot whose heads guess for the next step, or 0."""


@dataclass(frozen=True)
class StepPlan:
    new_sequences: list[NewSequence]
    page_grants: list[PageGrant]
    chunks: list[Chunk]
    """Ordered by adapter slot."""
    page_copies: list[PageCopy] = field(default_factory=list)
    """Made in order, before the chunks run."""
    drafts: list[Draft] = field(default_factory=list)
    awaits_guidance: bool = False
    """Whether it has a grammar or drafts. If not, its `Guidance` will be empty."""

    def __reduce__(self) -> tuple[Callable[..., StepPlan], tuple[object, ...]]:
        """Plain tuples pickle five times faster than named ones."""
        return _rebuild_plan, (vars(self) | {"chunks": list(map(tuple, self.chunks))},)


def _rebuild_plan(fields: dict[str, Any]) -> StepPlan:
    return StepPlan(chunks=list(map(Chunk._make, fields.pop("chunks"))), **fields)


class Guidance(NamedTuple):
    """What sampling needs that was unknown until the step before had ended. All by batch slot."""

    masks: dict[int, list[Ints]]
    """A grammar's: for the next token, then after each draft that it allows."""
    num_skipped: dict[int, int]
    """How far the device moved each chunk that follows drafts."""


class Verdict(NamedTuple):
    """What came of one `Draft`."""

    accepted: list[tuple[int, TokenLogprobs | None]]
    """These come before the chunk's own token."""
    guesses: list[int]
    """Its heads', for the positions after that token."""


@dataclass(frozen=True)
class StepResult:
    token_ids: list[int]
    """One for each chunk that samples, in order. Negative where the logits allowed none."""
    logprobs: dict[int, TokenLogprobs]
    """By batch slot, for those who asked."""
    prompt_logprobs: dict[int, list[TokenLogprobs]]
    """By batch slot: the logprobs of the prompt tokens that follow each of the chunk's tokens."""
    verdicts: dict[int, Verdict] = field(default_factory=dict)
    """By batch slot."""
    vectors: dict[int, list[float]] = field(default_factory=dict)
    """By batch slot, for each prompt with a readout that has ended."""
