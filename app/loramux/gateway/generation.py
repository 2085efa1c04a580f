"""One request's sequences, each from its place in the router's queue to its last token.

A sequence whose replica dies continues on another, from the tokens that it already has.
"""

import asyncio
import logging
import secrets
import time
import zlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import NamedTuple, Self

from loramux.adapters.registry.mender import Mend, mending
from loramux.engine.messages import Output, Request
from loramux.errors import DeadlineError, UnavailableError
from loramux.gateway.job import Job, Model
from loramux.gateway.record import Charge, SequenceAttempt
from loramux.results import Completion
from loramux.text.transcript import Transcript
from loramux.transport.engine_client import EngineClient, ReplicaLostError
from loramux.transport.messages import Ticket, Usage
from loramux.transport.router_client import RouterClient

MAX_DEATHS = 3
"""A sequence that was on this many replicas when they died may be what kills them."""
MAX_ATTEMPTS = 20
"""These also count replicas that proved dead before the sequence was sent to them."""
EXPECTED_OUTPUT_TOKENS = 256
"""The most that a tenant is charged in advance for an answer. Its real length settles that."""
SHORTEST_ROUTED_PREFIX = 256
"""The router sends prompts with the same beginning to one replica, from this many tokens on."""

_log = logging.getLogger(__name__)


class TokenCounts(NamedTuple):
    """What a request is charged for. A prompt counts once, however many sequences continue it."""

    prompt: int
    cached: int
    completion: int
    accepted_drafts: int
    rejected_drafts: int


class Generation:
    """An async context manager: leaving it aborts whatever still runs."""

    def __init__(
        self,
        model: Model,
        job: Job,
        grammar: str | None,
        router: RouterClient,
        engine: Callable[[str], EngineClient],
        mend: Mend,
    ) -> None:
        self.model, self.job = model, job
        self._grammar, self._router, self._engine, self._mend = grammar, router, engine, mend
        self._params = model.tokenizer.add_stop_tokens(job.params)
        self._prompts = [prompt for prompt in job.prompts for _ in range(job.n)]
        # Drawn here, not in the engine, so that another replica continues with the same noise.
        self.seeds = [
            secrets.randbits(63) if job.params.seed is None else (job.params.seed + sample) % 2**64
            for _ in job.prompts
            for sample in range(job.n)
        ]
        self.transcripts = [
            Transcript(model.tokenizer, job.params, len(prompt), model.version, job.text)
            for prompt in self._prompts
        ]
        self._charged_prompts: set[int] = set()
        self._changed: dict[int, None] = {}
        self._wake = asyncio.Event()
        self._error: Exception | None = None

    async def __aenter__(self) -> Self:
        self.model.record.work.append(self)
        self._tasks = [asyncio.create_task(self._run(i)) for i in range(len(self._prompts))]
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()

    async def results(self) -> list[Completion]:
        await asyncio.wait(self._tasks)
        if self._error:
            raise self._error
        return [transcript.result() for transcript in self.transcripts]

    async def chunks(self) -> AsyncIterator[list[tuple[int, Completion]]]:
        """Yield what is new in each sequence. A slower reader gets fewer, longer chunks."""
        num_unfinished = len(self.transcripts)
        while num_unfinished:
            await self._wake.wait()
            self._wake.clear()
            if self._changed:
                news = [(index, self.transcripts[index].take()) for index in self._changed]
                self._changed.clear()
                num_unfinished -= sum(chunk.finish_reason is not None for _, chunk in news)
                yield news
            if self._error:
                raise self._error

    def count_tokens(self) -> TokenCounts:
        first_samples = self.transcripts[:: self.job.n]
        return TokenCounts(
            prompt=sum(map(len, self.job.prompts)),
            cached=sum(each.first_output.num_cached_tokens for each in first_samples),
            completion=sum(len(each.token_ids) for each in self.transcripts),
            accepted_drafts=sum(each.num_accepted_drafts for each in self.transcripts),
            rejected_drafts=sum(each.num_rejected_drafts for each in self.transcripts),
        )

    @property
    def is_complete(self) -> bool:
        return all(each.finish_reason for each in self.transcripts)

    def count_served_tokens(self) -> Charge:
        """As `count_tokens`, less the prompts that have had no answer yet."""
        counts = self.count_tokens()
        answered = {i // self.job.n for i, each in enumerate(self.transcripts) if each.pieces}
        prompt = sum(len(self.job.prompts[number]) for number in answered)
        return Charge(prompt, counts.cached, counts.completion)

    async def _run(self, index: int) -> None:
        try:
            await self._generate(index)
        except Exception as error:
            self._error = self._error or error
            self._wake.set()
            for task in self._tasks:
                task.cancel()

    async def _generate(self, index: int) -> None:
        deadline_s = self.job.deadline_s
        left_s = deadline_s and deadline_s - (time.monotonic() - self.model.record.arrived_at)
        num_deaths = 0
        try:
            async with asyncio.timeout(left_s) as deadline:
                for attempt in range(MAX_ATTEMPTS):
                    try:
                        run = partial(self._attempt, index, attempt, left_s, deadline)
                        return await mending(self._mend, run)
                    except ReplicaLostError as lost:
                        _log.warning("Request %s lost replica %s", self.model.record.id, lost)
                        num_deaths += lost.had_request
                    if num_deaths == MAX_DEATHS:
                        raise UnavailableError(f"{num_deaths} replicas died under this request")
        except TimeoutError:
            message = f"No token came within the deadline of {deadline_s:g} s"
            raise DeadlineError(message, "deadline_s") from None
        raise UnavailableError("No replica can be reached")

    async def _attempt(
        self, index: int, attempt: int, left_s: float | None, deadline: asyncio.Timeout
    ) -> None:
        transcript, lease = self.transcripts[index], self.model.lease
        request = Request(
            id=self._router.new_id(),
            prompt_token_ids=self._prompts[index],
            params=self._params.model_copy(update={"seed": self.seeds[index]}),
            adapter=lease.adapter,
            generated_token_ids=tuple(transcript.token_ids),
            tenant=lease.tenant,
            cache_salt=self.job.cache_salt,
            grammar=self._grammar,
            readout=self.job.readouts[index] if self.job.readouts else None,
            predicted_token_ids=self.job.predicted_token_ids,
        )
        noted = SequenceAttempt(index, queued_at=time.monotonic())
        self.model.record.attempts.append(noted)

        def receive(output: Output) -> bool:
            transcript.add(output)
            if noted.first_output_at is None:
                noted.note_first_output(output.load_s)
                if not deadline.expired():
                    deadline.reschedule(None)
            self._changed[index] = None
            self._wake.set()
            return transcript.finish_reason is not None

        # Quotas and the queue's limit judge only a request's first sequence. Otherwise a large
        # request might never get all of its sequences in.
        admitted = bool(index or attempt)
        pays_prompt = index % self.job.n == 0 and index // self.job.n not in self._charged_prompts
        ticket, usage = _ticket(request, self.job.priority, left_s, admitted, pays_prompt), Usage()
        async with self._router.grant(ticket, usage) as replica:
            noted.granted_at, noted.replica = time.monotonic(), replica
            try:
                await self._engine(replica).generate(request, receive)
            except ReplicaLostError:
                usage.replica_lost = True
                raise
            except asyncio.CancelledError:
                self._charge_prompt(index, usage)  # or prefills that are cut short would be free
                raise
            finally:
                noted.ended_at = time.monotonic()
                if noted.first_output_at is not None:
                    self._charge_prompt(index, usage)
                    self._measure(usage, request, transcript, noted.first_output_at)

    def _charge_prompt(self, index: int, usage: Usage) -> None:
        """Of all the attempts at all of a prompt's sequences, the first to end pays for it."""
        if (number := index // self.job.n) not in self._charged_prompts:
            self._charged_prompts.add(number)
            usage.prompt_tokens = len(self._prompts[index])

    def _measure(
        self, usage: Usage, request: Request, transcript: Transcript, first_output_at: float
    ) -> None:
        usage.generated_tokens = len(transcript.token_ids) - len(request.generated_token_ids)
        if not request.generated_token_ids:
            usage.first_token_s = first_output_at - self.model.record.arrived_at
        if usage.generated_tokens > 1:
            decoding_s = time.monotonic() - first_output_at
            usage.mean_token_gap_s = decoding_s / (usage.generated_tokens - 1)


def _ticket(
    request: Request, priority: int, deadline_s: float | None, admitted: bool, pays_prompt: bool
) -> Ticket:
    """What the router needs to queue and place a sequence. It never sees the tokens."""
    prompt, max_tokens = request.prompt_token_ids, request.params.max_tokens
    version = request.adapter.version if request.adapter else None
    expected_tokens = EXPECTED_OUTPUT_TOKENS if max_tokens is None else max_tokens
    expected_tokens = min(expected_tokens, EXPECTED_OUTPUT_TOKENS) + len(prompt) * pays_prompt

    # Python hashes strings differently in each process, but not integers.
    scope = zlib.crc32(repr((request.tenant, request.cache_salt, version)).encode())
    prefix_keys, length = [], SHORTEST_ROUTED_PREFIX
    while length <= len(prompt):
        prefix_keys.append(hash((scope, *prompt[:length])))
        length *= 2
    return Ticket(
        id=request.id,
        tenant=request.tenant,
        version=version,
        expected_tokens=expected_tokens,
        prefix_keys=tuple(prefix_keys),
        deadline_s=deadline_s,
        admitted=admitted,
        priority=priority,
    )
