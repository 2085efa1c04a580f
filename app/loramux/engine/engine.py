"""The engine's loop: schedule, execute, commit."""

import dataclasses
import itertools
from collections.abc import Callable, Collection
from typing import Self

from loramux.adapters.ref import AdapterRef
from loramux.config import EngineSettings
from loramux.engine.distributed.rendezvous import Rendezvous
from loramux.engine.distributed.shard_group import ShardGroup
from loramux.engine.grammar import GrammarCompiler
from loramux.engine.messages import EngineCounters, EngineStatus, Output, Request
from loramux.engine.scheduling.adapter_manager import AdapterManager
from loramux.engine.scheduling.intake import check_request, fill_defaults
from loramux.engine.scheduling.page_pool import PagePool
from loramux.engine.scheduling.plan import Guidance, StepResult
from loramux.engine.scheduling.prefix_cache import PrefixCache
from loramux.engine.scheduling.scheduler import Scheduler, Step
from loramux.engine.scheduling.sequence import Sequence
from loramux.engine.scheduling.shards import Shards
from loramux.errors import RequestError
from loramux.standby import Standby


class Engine:
    """One replica of the model, driven from one thread: `add` requests, and call `step`."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self.description = shards.description
        self.limits = shards.limits
        self.overlaps = shards.is_asynchronous
        """Whether to launch a step before reading the last. A CPU would only answer later."""

        limits = shards.scheduler_limits
        self._counters = EngineCounters()
        self._pool = PagePool(self.limits.num_pages)
        self._prefixes = PrefixCache(self._pool)
        self._adapters = AdapterManager(
            shards,
            self._pool,
            limits.num_adapter_slots,
            limits.host_cache_bytes,
            self._counters,
            on_forgotten=self._prefixes.forget,
        )
        self._scheduler = Scheduler(
            limits, self._pool, self._prefixes, self._adapters, self._counters
        )
        self._grammars = GrammarCompiler(self.description)
        self._sequences: dict[str, Sequence] = {}
        self.standby = Standby()
        self._held: dict[Sequence, None] = {}  # those that came during a pause
        self._default_heads: AdapterRef | None = None
        self._arrivals = itertools.count()
        self._in_flight: tuple[Step, Callable[[], StepResult]] | None = None

    @classmethod
    def start(
        cls,
        settings: EngineSettings,
        device: str | None = None,
        rendezvous: Rendezvous | None = None,
    ) -> Self:
        """Become shard 0. With several shards, each of the others must be running `follow`."""
        return cls(ShardGroup(settings, device, rendezvous))

    @property
    def has_work(self) -> bool:
        """Call `step` only if so."""
        if self.standby.given_back or self.standby.pause in ("keep", "abort"):
            return False
        if len(self._sequences) > len(self._held) or self._in_flight:
            return True
        return self._adapters.has_work and not self.standby.pause

    def step(self) -> list[Output]:
        """Launch the next step, and return what the last one produced."""
        self._adapters.update()
        heads = self._adapters.find_pinned(self._default_heads) if self._default_heads else None
        step, outputs = self._scheduler.schedule(heads)
        if step:
            self.shards.forward(step.plan)
        outputs += self._commit()  # the device has the new step to work on meanwhile
        if step:
            self._in_flight = step, self.shards.sample(self._guide(step))
            self._counters.steps += 1
        if not self.overlaps:
            outputs += self._commit()
        if not step and not outputs:
            self.shards.idle()
        return self._forget_ended(outputs)

    def add(self, request: Request) -> None:
        """Queue a request, or raise `RequestError`."""
        if request.id in self._sequences:
            raise RequestError(f"The request id {request.id!r} is in use")
        check_request(request, self.description.spec, self.limits.max_model_len)
        request = fill_defaults(request, self.description)
        sequence = Sequence(request, next(self._arrivals), self.limits.max_model_len)
        if request.grammar is not None:
            sequence.constraint = self._grammars.start(request)
        self._sequences[request.id] = sequence
        if self.standby.pause:
            self._held[sequence] = None
        else:
            self._scheduler.add(sequence)

    def abort(self, request_id: str) -> None:
        """Free a request at once. No output follows, and an unknown id is ignored."""
        sequence = self._sequences.pop(request_id, None)
        if sequence in self._held:
            del self._held[sequence]
        elif sequence:
            self._scheduler.finish(sequence)

    def settle(self) -> list[Output]:
        """Return what the step in flight produced, and launch no other."""
        return self._forget_ended(self._commit())

    def stand_by(self, wanted: Standby) -> list[Output]:
        """Pause, resume, sleep or wake, after `settle`. Returns the aborted requests' last outputs.

        Requests that sleep through keep their tokens, and are recomputed like preempted ones.
        """
        if returning := self.standby.given_back - wanted.given_back:
            self.shards.take_back(returning, is_whole=not wanted.given_back)
        if leaving := wanted.given_back - self.standby.given_back:
            self._scheduler.preempt_all()
            self._adapters.vacate_pool(self.shards.idle)
            self._prefixes.clear()
            self.shards.give_back(leaving)
        self.standby, outputs = wanted, []
        if wanted.pause == "abort":
            for sequence in [each for each in self._sequences.values() if each not in self._held]:
                self.abort(sequence.request.id)
                cached = sequence.num_cached_tokens or 0
                outputs.append(Output(sequence.request.id, None, "abort", None, cached))
        while self._held and not wanted.pause:
            self._scheduler.add(self._held.popitem()[0])
        return outputs

    def clear_prefixes(self) -> None:
        self._prefixes.clear()

    def set_pinned(
        self, refs: Collection[AdapterRef], default_heads: AdapterRef | None = None
    ) -> None:
        """Keep these adapters in the pool, and no others. Pins may take half of it.

        `default_heads` has the Medusa heads for requests whose own adapter has none.
        """
        self._default_heads = default_heads
        self._adapters.set_pinned([default_heads, *refs] if default_heads else refs)

    def forget(self, version: str) -> None:
        """Free a version's pages, host copy and cached prefixes, once its requests have ended."""
        self._adapters.forget(version)

    def status(self) -> EngineStatus:
        pool, adapters = self._pool, self._adapters
        return EngineStatus(
            num_running=len(self._scheduler.running),
            num_waiting=len(self._scheduler.waiting) + len(self._held),
            kv_pages=pool.num_pages - pool.num_free - adapters.num_pages - self._prefixes.num_idle,
            cached_prefix_pages=self._prefixes.num_idle,
            adapter_pages=adapters.num_pages,
            free_pages=pool.num_free,
            pool_versions=adapters.versions(lambda adapter: adapter.resident),
            host_versions=adapters.versions(lambda adapter: adapter.in_host),
            running_versions=adapters.versions(lambda adapter: adapter.num_running),
            host_cache_bytes=adapters.host_bytes,
            counters=dataclasses.replace(self._counters, graph_steps=self.shards.num_graph_steps),
        )

    def close(self) -> None:
        """Stop the background threads, and free every shard's memory."""
        self._in_flight = None
        self._grammars.close()
        self.shards.close()

    def _forget_ended(self, outputs: list[Output]) -> list[Output]:
        for output in outputs:
            if output.is_last:
                del self._sequences[output.request_id]
        return outputs

    def _commit(self) -> list[Output]:
        if self._in_flight is None:
            return []
        (step, wait), self._in_flight = self._in_flight, None
        return self._scheduler.commit(step, wait())

    def _guide(self, step: Step) -> Guidance:
        guidance, constrained = Guidance({}, {}), {}
        if not step.plan.awaits_guidance:
            return guidance
        for chunk, sequence in zip(step.plan.chunks, step.sequences, strict=True):
            attempt = step.attempts.get(sequence)
            if attempt and attempt.num_unsure and not sequence.finished:
                guidance.num_skipped[chunk.batch_slot] = attempt.num_skipped
            if sequence.constraint and chunk.samples and not sequence.finished:
                drafts = attempt.drafts if attempt else []
                constrained[chunk.batch_slot] = sequence.constraint, drafts
        guidance.masks.update(self._grammars.find_masks(constrained))
        return guidance
