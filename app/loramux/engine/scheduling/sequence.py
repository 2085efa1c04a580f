"""One request's progress through the engine."""

from __future__ import annotations

import hashlib
import math
from array import array
from typing import TYPE_CHECKING

from loramux.adapters.tasks import check_task
from loramux.engine.messages import Output, Request
from loramux.errors import LoramuxError, RequestError
from loramux.results import FinishReason, TokenLogprobs

if TYPE_CHECKING:
    from loramux.engine.grammar import Constraint
    from loramux.engine.scheduling.adapter_manager import Adapter, PackedInfo
    from loramux.engine.scheduling.prefix_cache import Block

NEVER = 2**62


class Sequence:
    """A request, the tokens that it has so far, and what it holds while it runs.

    The next step is planned before the last is read back, so `num_tokens` can be one more than
    `len(token_ids)`: a token that only the shards know yet.
    """

    def __init__(self, request: Request, arrival: int, max_model_len: int) -> None:
        self.request = request
        self.arrival = arrival
        self.token_ids = [*request.prompt_token_ids, *request.generated_token_ids]
        self.num_prompt_tokens = len(request.prompt_token_ids)
        self.num_tokens = len(self.token_ids)
        max_tokens = request.params.max_tokens
        wanted_length = NEVER if max_tokens is None else self.num_prompt_tokens + max_tokens
        self.final_length = min(wanted_length, max_model_len)
        self.stop_token_ids = frozenset(request.params.stop_token_ids)
        self.num_unsure = 0
        """Drafts in flight. No count here includes them until they have been accepted."""
        self.constraint: Constraint | None = None
        self.finished = False

        self.adapter: Adapter | None = None
        self.adapter_start: int | None = None if request.adapter else NEVER
        """The first position that the adapter applies to; None until the adapter has been read."""
        self.earlier_load_s = 0.0
        """Its adapter's `load_s` when it arrived."""
        self.batch_slot: int | None = None
        self.blocks: list[list[Block]] = []
        """For each cache group, those that it holds, from its entry in `first_blocks` on."""
        self.first_blocks: list[int] = []
        self.state: Block = ()
        self.room = 0
        """The position up to which it can run before its pages need another look."""
        self.num_computed_tokens = 0
        self.num_offered_blocks = 0
        self.num_cached_tokens: int | None = None
        self.long_rope = False

        wants_scores = request.params.prompt_logprobs is not None
        self.prompt_logprobs: list[TokenLogprobs | None] | None = None
        """Gathered here until the first output takes them."""
        if wants_scores and not request.generated_token_ids:
            self.prompt_logprobs = [None]
        self._page_keys: list[bytes] = []

    def meet_adapter(self, info: PackedInfo) -> None:
        """Settle what could not be known before the adapter was read."""
        check_task(self.request.task, info.task)
        check_token_ids(self.request, info.vocab_size)
        invocation = list(info.invocation_token_ids)
        if not invocation:
            self.adapter_start = 0 if info.changes_model else NEVER
            return
        if self.request.prompt_embeddings is not None:
            raise RequestError("An activated LoRA needs a prompt of tokens, not of embeddings")
        prompt, size = self.request.prompt_token_ids, len(invocation)
        starts = reversed(range(len(prompt) - size + 1))
        self.adapter_start = next((i for i in starts if prompt[i : i + size] == invocation), NEVER)

    def use_long_rope(self) -> None:
        """LongRoPE has switched frequencies, so no KV from before can be reused."""
        self.long_rope = True
        self._page_keys.clear()

    def page_version(self, index: int, page_tokens: int) -> str | None:
        """The adapter version that shaped a page's KV; None if the base model alone did."""
        assert self.adapter_start is not None
        adapted = self.request.adapter and self.adapter_start < (index + 1) * page_tokens
        return self.request.adapter.version if self.request.adapter and adapted else None

    def page_key(self, index: int, page_tokens: int) -> bytes:
        """A hash of everything that decides a full page's KV, and of who may share it."""
        while len(self._page_keys) <= index:
            page = len(self._page_keys)
            if page == 0:
                owner = (self.request.tenant, self.request.cache_salt, self.long_rope)
                earlier = hashlib.sha256(repr(owner).encode()).digest()
            else:
                earlier = self._page_keys[-1]
            tokens = array("q", self.token_ids[page * page_tokens : (page + 1) * page_tokens])
            version = self.page_version(page, page_tokens)
            adapter = f"{version} from {self.adapter_start}".encode() if version else b""
            self._page_keys.append(hashlib.sha256(earlier + tokens.tobytes() + adapter).digest())
        return self._page_keys[index]

    def accept(self, token_id: int, logprobs: TokenLogprobs | None) -> Output:
        """Take the token that a step sampled, and say whether that ends the request."""
        if token_id < 0:
            message = "No token could be chosen: the logits were not finite, or all were ruled out"
            return Output(self.request.id, error=LoramuxError(message))
        scores, self.prompt_logprobs = self.prompt_logprobs, None
        cached = self.num_cached_tokens or 0
        load_s = self.adapter.load_s - self.earlier_load_s if self.adapter else 0.0
        if len(self.token_ids) >= self.final_length:  # only the prompt was wanted
            return Output(self.request.id, None, "length", None, cached, scores, load_s)

        self.token_ids.append(token_id)
        try:
            # Asked even about a stop token, which is all that a grammar that has failed allows.
            is_complete = self.constraint is not None and self.constraint.ends(token_id)
        except RequestError as error:
            return Output(self.request.id, error=error)
        reason: FinishReason | None = None
        if is_complete or token_id in self.stop_token_ids:
            reason = "stop"
        elif len(self.token_ids) >= self.final_length:
            reason = "length"
        return Output(self.request.id, token_id, reason, logprobs, cached, scores, load_s)

    def accept_vector(self, vector: list[float]) -> Output:
        if not math.isfinite(sum(vector)):
            return Output(self.request.id, error=LoramuxError("The hidden states were not finite"))
        return Output(
            self.request.id, None, "stop", None, self.num_cached_tokens or 0, vector=vector
        )

    @property
    def reads_every_position(self) -> bool:
        """If so, it can take nothing from the prefix cache."""
        readout = self.request.readout
        return self.prompt_logprobs is not None or bool(readout and readout.kind == "mean")

    def end_for_lack_of_room(self, error: LoramuxError) -> Output:
        """The pool can hold no more of it. With no `max_tokens`, that is where its context ends."""
        params, num_generated = self.request.params, len(self.token_ids) - self.num_prompt_tokens
        if params.max_tokens is None and num_generated >= max(params.min_tokens, 1):
            return Output(self.request.id, None, "length", None, self.num_cached_tokens or 0)
        return Output(self.request.id, error=error)


def check_token_ids(request: Request, vocab_size: int) -> None:
    """Refuse a request that names a token which its model, with its adapter, does not have."""
    named = {
        "prompt": [*request.prompt_token_ids, *request.generated_token_ids],
        "prediction": list(request.predicted_token_ids),
        "logit_bias": list(request.params.logit_bias),
        "stop_token_ids": list(request.params.stop_token_ids),
    }
    for param, token_ids in named.items():
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < vocab_size:
                message = (
                    f"{param} holds the token {token_id}, outside the vocabulary of {vocab_size}"
                )
                raise RequestError(message, param)
