"""What a request asks for, the model that it asks, and whether the one fits the other."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

from loramux.engine.messages import Readout
from loramux.errors import ContextLengthError, RequestError, TooLargeError
from loramux.gateway import limits
from loramux.gateway.record import RequestRecord
from loramux.sampling import SamplingParams
from loramux.text.grammar import Grammar
from loramux.text.tokenizer import Tokenizer
from loramux.text.transcript import TextOptions
from loramux.transport.messages import Lease


@dataclass(frozen=True, kw_only=True)
class Job:
    """What one request asks for: `n` sequences for each prompt."""

    prompts: list[list[int]] = field(default_factory=list)
    params: SamplingParams
    n: int = 1
    grammar: Grammar | None = None
    cache_salt: str = ""
    deadline_s: float | None = None
    """Seconds from the request's arrival within which each first token must come."""
    priority: int = 0
    """Among its tenant's requests in the router's queue, the lowest goes first."""
    max_prompt_tokens: int | None = None
    """How many of a prompt's last tokens `truncate` keeps. -1 leaves room for the output."""
    predicted_token_ids: tuple[int, ...] = ()
    """The gateway makes these from `params.prediction`."""
    may_fill_context: bool = False
    """A chat's `max_tokens` may be more than the context has room for, and then ends with it."""
    readouts: Sequence[Readout] = ()
    """One for each prompt, if they are to be classified or embedded."""
    text: TextOptions = field(default_factory=TextOptions)

    def truncate(self, prompt: list[int], max_model_len: int) -> list[int]:
        count = self.max_prompt_tokens
        if count == -1:
            count = max(1, max_model_len - _least_room(self.params))
        return prompt[-count:] if count else prompt

    def params_for(self, prompt: list[int], max_model_len: int) -> SamplingParams:
        room = max(1, max_model_len - len(prompt))
        if self.may_fill_context and _least_room(self.params) > room:
            return self.params.model_copy(update={"max_tokens": room})
        return self.params


@dataclass(frozen=True)
class Model:
    """The base or one adapter version, held for one request."""

    name: str
    """For the reply: as it was asked for, or of a split the side that answers."""
    lease: Lease
    tokenizer: Tokenizer
    max_model_len: int
    record: RequestRecord

    @property
    def version(self) -> str | None:
        return self.lease.adapter.version if self.lease.adapter else None

    def check_fits(self, prompt: list[int], params: SamplingParams) -> None:
        """The engine would say so too, but only after the queue."""
        if not prompt:
            raise RequestError("The prompt is empty", "prompt")
        room = _least_room(params)
        if len(prompt) + room > self.max_model_len:
            raise self.too_long(
                f"you requested {len(prompt) + room} tokens ({len(prompt)} in the messages, {room} "
                "in the completion)",
                "max_tokens" if len(prompt) < self.max_model_len else "prompt",
            )

    def check_text_length(self, num_characters: int) -> None:
        """Refuse what could never fit, before it is tokenised."""
        if num_characters > self.max_model_len * limits.MAX_CHARACTERS_PER_TOKEN:
            raise self.too_long(f"a prompt of {num_characters} characters is too long", "prompt")

    def too_long(self, request: str, param: str) -> ContextLengthError:
        return ContextLengthError(
            f"This model's maximum context length is {self.max_model_len} tokens. However, "
            f"{request}. Please reduce the length of the messages or completion.",
            param,
        )


def _least_room(params: SamplingParams) -> int:
    """The tokens that the context must have left for the output."""
    return max(1, params.min_tokens) if params.max_tokens is None else params.max_tokens


def within_limit(job: Job, model: Model) -> Job:
    """Refuse a job that could pass `MAX_TOKENS`. One without `max_tokens` ends there instead."""
    params = job.params
    prompt_cost = job.n * sum(map(len, job.prompts)) * (1 + (params.prompt_logprobs or 0))
    step_cost = job.n * len(job.prompts) * (1 + (params.logprobs or 0))
    allowed = (limits.MAX_TOKENS - prompt_cost) // step_cost
    room = model.max_model_len - min(map(len, job.prompts))
    wanted = _least_room(params)
    if wanted > allowed:
        raise TooLargeError(
            f"The request could take {prompt_cost + step_cost * wanted} tokens, "
            f"counting every sequence and each alternative in logprobs, and the limit is "
            f"{limits.MAX_TOKENS}. Split it, or lower n, max_tokens or the logprobs"
        )
    if params.max_tokens is None and allowed < room:
        return dataclasses.replace(job, params=params.model_copy(update={"max_tokens": allowed}))
    return job
