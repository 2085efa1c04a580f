"""Which tokens run in the next step. Plain Python over integers: it touches no tensor."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from loramux.engine.messages import EngineCounters, Output
from loramux.engine.scheduling.adapter_manager import Adapter, AdapterManager
from loramux.engine.scheduling.cache_manager import CacheManager, PageChanges
from loramux.engine.scheduling.drafting.policy import DraftLimits
from loramux.engine.scheduling.drafting.speculator import Attempt, Speculator
from loramux.engine.scheduling.page_pool import PagePool
from loramux.engine.scheduling.plan import Chunk, NewSequence, StepPlan, StepResult, Verdict
from loramux.engine.scheduling.prefix_cache import PrefixCache
from loramux.engine.scheduling.sequence import NEVER, Sequence
from loramux.engine.scheduling.waiting import WaitingQueue
from loramux.errors import LoramuxError, RequestError
from loramux.models.pages import CacheShape


@dataclass(frozen=True, kw_only=True)
class SchedulerLimits:
    max_sequences: int
    max_batch_tokens: int
    page_tokens: int
    max_adapter_pages: int
    num_adapter_slots: int
    host_cache_bytes: int
    caches_prefixes: bool
    cache: CacheShape = field(default_factory=CacheShape)
    long_rope_threshold: int | None = None
    balanced_tokens: int = NEVER
    """How many tokens take a step as long to compute as its weights take to read."""
    drafts: DraftLimits | None = None
    """None without speculation."""


class Step(NamedTuple):
    """A plan for the shards, and the sequence behind each of its chunks."""

    plan: StepPlan
    sequences: list[Sequence]
    attempts: dict[Sequence, Attempt]


@dataclass
class _PlanSoFar:
    budget: int
    """How many more tokens the step may take."""
    new_sequences: list[NewSequence] = field(default_factory=list)
    pages: PageChanges = field(default_factory=PageChanges)
    work: list[tuple[Chunk, Sequence]] = field(default_factory=list)


class Scheduler:
    """Continuous batching: running sequences first, oldest first, then new ones as room allows."""

    def __init__(
        self,
        limits: SchedulerLimits,
        pool: PagePool,
        prefixes: PrefixCache,
        adapters: AdapterManager,
        counters: EngineCounters,
    ) -> None:
        self._limits = limits
        self._pool = pool
        self._cache = CacheManager(
            limits.cache,
            pool,
            prefixes,
            page_tokens=limits.page_tokens,
            max_chunk=limits.max_batch_tokens,
            caches_prefixes=limits.caches_prefixes,
        )
        self._adapters = adapters
        self._counters = counters
        self._speculator = None
        if limits.drafts:
            self._speculator = Speculator(limits.drafts, limits.long_rope_threshold, counters)
        self._free_batch_slots = list(reversed(range(limits.max_sequences)))
        self._unrunnable: list[tuple[Sequence, Output]] = []  # each with its last output
        self.waiting = WaitingQueue(window=2 * limits.max_sequences)
        self.running: dict[Sequence, None] = {}  # in order of admission

    def add(self, sequence: Sequence) -> None:
        if sequence.request.adapter:
            sequence.adapter = self._adapters.acquire(sequence.request.adapter)
            sequence.earlier_load_s = sequence.adapter.load_s
        self.waiting.add(sequence)

    def finish(self, sequence: Sequence) -> None:
        """End a sequence, whatever its state. What steps in flight compute for it is ignored."""
        sequence.finished = True
        if sequence in self.running:
            self._vacate(sequence)
        else:
            self.waiting.remove(sequence)
        if sequence.adapter:
            self._adapters.release(sequence.adapter)

    def preempt_all(self) -> None:
        for sequence in list(self.running):
            self._preempt(sequence)

    def schedule(self, default_heads: Adapter | None) -> tuple[Step | None, list[Output]]:
        """Plan the next step, if anything can run. Also returns the requests that never can."""
        plan = _PlanSoFar(self._budget())
        self._cache.snapshots.release_copied()
        if self._continue_running(plan) and plan.budget and self._free_batch_slots:
            self._admit_waiting(plan)
        endings = [output for _, output in self._unrunnable]
        while self._unrunnable:
            self.finish(self._unrunnable.pop()[0])
        if not plan.work:
            return None, endings
        plan.work.sort(key=lambda item: item[0].adapter_slot)
        drafts, attempts = (
            self._speculator.add_drafts(
                plan.work, plan.budget, default_heads, partial(self._make_room_for_drafts, plan)
            )
            if self._speculator
            else ([], {})
        )
        chunks, sequences = [chunk for chunk, _ in plan.work], [each for _, each in plan.work]
        is_guided = bool(drafts) or any(sequence.constraint for sequence in sequences)
        grants, copies = plan.pages.grants, plan.pages.copies
        whole = StepPlan(plan.new_sequences, grants, chunks, copies, drafts, is_guided)
        return Step(whole, sequences, attempts), endings

    def commit(self, step: Step, result: StepResult) -> list[Output]:
        """Apply a step's result, which is judged against its own plan, not the present state."""
        outputs = []
        token_ids = iter(result.token_ids)
        for chunk, sequence in zip(step.plan.chunks, step.sequences, strict=True):
            token_id = next(token_ids) if chunk.samples else None
            if sequence.finished:
                continue
            if chunk.scores_prompt and sequence.prompt_logprobs is not None:
                scores = result.prompt_logprobs.get(chunk.batch_slot, [])
                sequence.prompt_logprobs[chunk.first_position + 1 :] = scores
            if token_id is None:
                if chunk.batch_slot in result.vectors:
                    outputs.append(sequence.accept_vector(result.vectors[chunk.batch_slot]))
                    self.finish(sequence)
                continue
            logprobs = result.logprobs.get(chunk.batch_slot)
            if self._speculator and (attempt := step.attempts.get(sequence)):
                verdict = result.verdicts.get(chunk.batch_slot) or Verdict([], [])
                outputs += self._speculator.settle(attempt, verdict, token_id, logprobs)
            else:
                outputs.append(sequence.accept(token_id, logprobs))
            if outputs[-1].is_last:
                self.finish(sequence)
        self._counters.generated_tokens += sum(each.token_id is not None for each in outputs)
        return outputs

    def _budget(self) -> int:
        """With many sequences decoding, prompts are spread over their steps.

        A step of decodes alone wastes arithmetic, and a very large one stalls every stream. Whole
        multiples of the balance point also suit cuBLAS, whose cost rises in stairs.
        """
        num_running, balance = len(self.running), self._limits.balanced_tokens
        if 2 * num_running < balance:
            return self._limits.max_batch_tokens
        return min((-(-num_running // balance) + 1) * balance, self._limits.max_batch_tokens)

    def _continue_running(self, plan: _PlanSoFar) -> bool:
        """Give each running sequence its next chunk. Returns False if memory ran out."""
        had_room, rope_threshold = True, self._limits.long_rope_threshold or NEVER
        for sequence in list(self.running):
            if sequence.batch_slot is None or not plan.budget:
                continue
            if sequence.num_tokens >= sequence.final_length and (
                sequence.num_tokens > len(sequence.token_ids)
            ):
                continue  # its last token is in flight
            if sequence.num_tokens > rope_threshold and not sequence.long_rope:
                self._preempt(sequence)
                continue
            if sequence.num_tokens > sequence.room:
                start, end = sequence.num_computed_tokens, sequence.num_tokens
                needed = self._cache.trim(sequence, start, end)
                # The newest go first, and none of them has a chunk in this plan yet.
                while self._pool.num_available < needed and sequence.batch_slot is not None:
                    self._preempt(next(reversed(self.running)))
                    had_room = False
                if sequence.batch_slot is None:
                    continue
                self._cache.extend(sequence, start, end, plan.pages)
            self._add_chunk(sequence, plan)
        return had_room

    def _admit_waiting(self, plan: _PlanSoFar) -> None:
        promised_pages = 0  # to candidates whose adapters are still on their way to the pool
        for sequence in self.waiting.candidates(self._is_ready):
            if not plan.budget or not self._free_batch_slots:
                return
            adapter = sequence.adapter
            if adapter is None or adapter.resident:
                if self._admit(sequence, plan, promised_pages):
                    continue
            else:
                assert adapter.info
                promised_pages += self._cache.count_pages(sequence)
                # It may have been evicted earlier in this very loop, and have to be read again.
                if adapter.uploading or not adapter.in_host or not self._adapters.can_upload():
                    continue
                if self._fits(promised_pages + adapter.info.num_pages):
                    self._adapters.upload(adapter)
                    continue
            # Nobody passes a request that does not fit, or a large one could wait for ever.
            if not self.running and not self._adapters.is_uploading:
                self._unrunnable.append(
                    (sequence, sequence.end_for_lack_of_room(self._too_large(sequence)))
                )
            return

    def _is_ready(self, sequence: Sequence) -> bool:
        """Whether only room is missing. A sequence that turns out unable to run is refused."""
        adapter, constraint = sequence.adapter, sequence.constraint
        try:
            if adapter and adapter.error:
                raise adapter.error
            if adapter and adapter.info and sequence.adapter_start is None:
                sequence.meet_adapter(adapter.info)
                if adapter.info.num_pages > self._limits.max_adapter_pages:
                    raise self._too_large(sequence)
            if constraint and not constraint.is_compiled():
                return False
        except LoramuxError as error:
            self._unrunnable.append((sequence, Output(sequence.request.id, error=error)))
            return False
        has_all_tokens = sequence.num_tokens == len(sequence.token_ids)
        return has_all_tokens and (adapter is None or adapter.in_host or bool(adapter.pages))

    def _admit(self, sequence: Sequence, plan: _PlanSoFar, promised_pages: int) -> bool:
        """Start a sequence, if there are pages for all the tokens that it has."""
        if sequence.num_tokens > (self._limits.long_rope_threshold or NEVER):
            sequence.use_long_rope()
        if sequence.adapter and self._pool.is_parked(sequence.adapter):
            promised_pages += len(sequence.adapter.pages)
        prefix = self._cache.find_prefix(sequence)
        if not self._fits(promised_pages + self._cache.count_to_start(sequence, prefix)):
            # Restoring a snapshot takes more room than starting afresh, and none will come free.
            if self.running or not self._fits(promised_pages + self._cache.count_pages(sequence)):
                return False
            prefix = self._cache.no_prefix()

        if sequence.adapter:
            self._adapters.start_running(sequence.adapter)
        self.waiting.remove(sequence)
        self.running[sequence] = None
        sequence.batch_slot = batch_slot = self._free_batch_slots.pop()
        self._cache.start(sequence, prefix, plan.pages)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(
                sequence.num_computed_tokens, sequence.num_prompt_tokens
            )
            self._counters.prompt_tokens += sequence.num_prompt_tokens
            self._counters.cached_prompt_tokens += sequence.num_cached_tokens
        request, token_ids = sequence.request, list(sequence.token_ids)
        plan.new_sequences.append(
            NewSequence(
                batch_slot,
                token_ids,
                sequence.num_prompt_tokens,
                request.params,
                request.prompt_embeddings,
                request.readout,
            )
        )
        self._add_chunk(sequence, plan)
        return True

    def _add_chunk(self, sequence: Sequence, plan: _PlanSoFar) -> None:
        assert sequence.batch_slot is not None and sequence.adapter_start is not None
        start = sequence.num_computed_tokens
        end = min(sequence.num_tokens, start + plan.budget, sequence.room)
        slot = 0
        if start < sequence.adapter_start:
            end = min(end, sequence.adapter_start)  # a chunk has one adapter, or none
        elif sequence.adapter:
            slot = sequence.adapter.slot
        is_last = end == sequence.num_tokens
        samples = is_last and not sequence.request.readout
        scores = sequence.prompt_logprobs is not None and start < sequence.num_prompt_tokens
        chunk = Chunk(
            slot, sequence.batch_slot, start, end - start, samples, scores, sequence.long_rope
        )
        plan.work.append((chunk, sequence))
        plan.budget -= end - start
        sequence.num_computed_tokens = end
        sequence.num_tokens += is_last  # a vector in flight counts as a token does
        if end >= (sequence.num_offered_blocks + 1) * self._limits.page_tokens:
            self._cache.offer(sequence)

    def _make_room_for_drafts(
        self, plan: _PlanSoFar, sequence: Sequence, start: int, end: int
    ) -> bool:
        """They take only pages that are to spare."""
        if end > sequence.room and self._fits(self._cache.trim(sequence, start, end)):
            self._cache.extend(sequence, start, end, plan.pages)
        return end <= sequence.room

    def _fits(self, num_pages: int) -> bool:
        """A block is left for each running sequence to grow into, so that preemption stays rare."""
        spare_pages = len(self.running) * self._limits.cache.pages_per_block
        return num_pages + spare_pages <= self._pool.num_available

    def _preempt(self, sequence: Sequence) -> None:
        """Take back a sequence's batch slot and pages. They are recomputed from its tokens."""
        self._vacate(sequence)
        self.waiting.add(sequence)
        self._counters.preemptions += 1

    def _vacate(self, sequence: Sequence) -> None:
        assert sequence.batch_slot is not None
        self._cache.stop(sequence)
        if self._speculator:
            self._speculator.stop(sequence)
        if sequence.adapter:
            self._adapters.stop_running(sequence.adapter)
        del self.running[sequence]
        self._free_batch_slots.append(sequence.batch_slot)
        sequence.batch_slot = None

    def _too_large(self, sequence: Sequence) -> RequestError:
        info = sequence.adapter.info if sequence.adapter else None
        num_pages = self._cache.count_pages(sequence)
        return RequestError(
            f"The request does not fit in the pool: it needs {num_pages} pages for "
            f"its tokens and {info.num_pages if info else 0} for its adapter. The pool has "
            f"{self._pool.num_pages}, less those of pinned adapters, and an adapter may take "
            f"{self._limits.max_adapter_pages}. Raise pool_bytes"
        )
