"""What goes into an engine and what comes out. Everything here pickles, and none needs torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from loramux.adapters.ref import AdapterRef
from loramux.adapters.tasks import Pooling, Task
from loramux.config import DEFAULT_TENANT
from loramux.errors import LoramuxError
from loramux.results import FinishReason, TokenLogprobs
from loramux.sampling import SamplingParams

if TYPE_CHECKING:
    from torch import Tensor


NO_TOKENS = SamplingParams(max_tokens=0)


class Readout(NamedTuple):
    """What reads a prompt's hidden states in place of the sampler."""

    kind: Literal["score"] | Pooling
    first_position: int = 0
    """Of the tokens that a mean covers."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """One sequence to generate. The engine sees tokens only: stop strings are the caller's."""

    id: str
    prompt_token_ids: list[int]
    params: SamplingParams
    adapter: AdapterRef | None = None
    generated_token_ids: tuple[int, ...] = ()
    """Output of an earlier attempt to continue from. It counts towards `max_tokens`."""
    tenant: str = DEFAULT_TENANT
    cache_salt: str = ""
    """Cached prefixes are shared only within one tenant and one salt."""
    grammar: str | None = None
    """An llguidance grammar that the output must follow."""
    prompt_embeddings: Tensor | None = None
    """[prompt tokens, hidden size], in place of the embeddings of `prompt_token_ids`."""
    predicted_token_ids: tuple[int, ...] = ()
    """What the caller expects the output to be, as a source of drafts."""
    readout: Readout | None = None
    """With one, `params` must be `NO_TOKENS`, and the only output has a `vector`."""

    @property
    def task(self) -> Task:
        if self.readout is None:
            return "generate"
        return "classify" if self.readout.kind == "score" else "embed"


class Output(NamedTuple):
    """One piece of a request's news: a token, its end, or both.

    The last output of a request has a `finish_reason` or an `error`, unless it was aborted.
    """

    request_id: str
    token_id: int | None = None
    finish_reason: FinishReason | None = None
    logprobs: TokenLogprobs | None = None
    num_cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    """On the first output only, and never when continuing an earlier attempt."""
    load_s: float = 0.0
    """How long the reads and uploads of its adapter took that have ended since it arrived."""
    error: LoramuxError | None = None
    was_drafted: bool = False
    num_rejected_drafts: int = 0
    vector: list[float] | None = None
    """A classifier's logits, or an embedding."""

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.error)


@dataclass(frozen=True)
class EngineLimits:
    """What an engine settled on at start-up."""

    max_model_len: int
    num_pages: int
    page_bytes: int
    device: str
    dtype: str


@dataclass
class EngineCounters:
    """Totals since start-up."""

    steps: int = 0
    graph_steps: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    preemptions: int = 0
    adapter_reads: int = 0
    """Adapters read from the store into host memory."""
    adapter_read_s: float = 0.0
    adapter_uploads: int = 0
    """Adapters copied from host memory into the pool."""
    adapter_upload_s: float = 0.0
    adapter_evictions: int = 0


@dataclass(frozen=True)
class EngineStatus:
    """An engine at one moment. The four kinds of page add up to `EngineLimits.num_pages`."""

    num_running: int
    num_waiting: int
    kv_pages: int
    cached_prefix_pages: int
    adapter_pages: int
    free_pages: int
    pool_versions: frozenset[str]
    host_versions: frozenset[str]
    running_versions: frozenset[str]
    host_cache_bytes: int
    counters: EngineCounters
