"""The engine's loop: schedule, execute, commit."""

import dataclasses
import itertools
import secrets
import time
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Self

import torch

from loramux.adapters.ref import AdapterRef
from loramux.config import EngineSettings
from loramux.engine.distributed.rendezvous import Rendezvous
from loramux.engine.distributed.shard_group import ShardGroup
from loramux.engine.grammar import GrammarCompiler
from loramux.engine.messages import EngineCounters, EngineStatus, Output, Request
from loramux.engine.scheduling.adapter_manager import AdapterManager
from loramux.engine.scheduling.page_pool import PagePool
from loramux.engine.scheduling.prefix_cache import PrefixCache
from loramux.engine.scheduling.scheduler import Scheduler, SchedulerLimits, Step
from loramux.engine.scheduling.sequence import Sequence, check_token_ids
from loramux.engine.worker import sizing
from loramux.engine.worker.adapter_pages import MAX_ADAPTER_PAGES, count_adapter_slots
from loramux.engine.worker.runner import PendingResult
from loramux.errors import RequestError
from loramux.models.description import ModelDescription
from loramux.models.layout import PAGE_TOKENS
from loramux.models.rope import long_rope_threshold
from loramux_kernels.tiles import Ints

_NAP_S = 0.001


class Engine:
    """One replica of the model, driven from one thread: `add` requests, and call `step`."""

    def __init__(
        self, settings: EngineSettings, description: ModelDescription, shards: ShardGroup
    ) -> None:
        self.description = description
        self.limits = shards.local.limits
        self.shards = shards
        self.device = shards.local.device
        self.overlaps = self.device.type == "cuda"
        """Whether to launch a step before reading the last. A CPU would only answer later."""

        max_sequences = sizing.count_batch_slots(settings)
        self._counters = EngineCounters()
        self._pool = PagePool(self.limits.num_pages)
        self._prefixes = PrefixCache(self._pool)
        self._adapters = AdapterManager(
            shards,
            self._pool,
            count_adapter_slots(max_sequences),
            sizing.choose_host_cache_bytes(settings, self.device),
            self._counters,
            on_forgotten=self._prefixes.forget,
        )
        limits = SchedulerLimits(
            max_sequences=max_sequences,
            max_batch_tokens=settings.max_batch_tokens,
            page_tokens=PAGE_TOKENS,
            max_adapter_pages=min(MAX_ADAPTER_PAGES, self.limits.num_pages),
            caches_prefixes=settings.prefix_cache,
            long_rope_threshold=long_rope_threshold(description.spec),
            balanced_tokens=sizing.count_balanced_tokens(description.spec),
        )
        self._scheduler = Scheduler(
            limits, self._pool, self._prefixes, self._adapters, self._counters
        )
        self._grammars = GrammarCompiler(description)
        self._sequences: dict[str, Sequence] = {}
        self._arrivals = itertools.count()
        self._in_flight: tuple[Step, PendingResult] | None = None

    @classmethod
    def start(
        cls,
        settings: EngineSettings,
        device: str | None = None,
        rendezvous: Rendezvous | None = None,
    ) -> Self:
        """Become shard 0. With several shards, each of the others must be running `follow`."""
        assert rendezvous is not None or settings.tensor_parallel == 1
        description = ModelDescription.load(settings.model, settings.revision)
        chosen = sizing.choose_device(device or settings.device)
        with torch.no_grad(), _selecting(chosen):
            return cls(settings, description, ShardGroup(settings, description, chosen, rendezvous))

    @property
    def has_work(self) -> bool:
        return bool(self._sequences or self._in_flight or self._adapters.has_work)

    def step(self) -> list[Output]:
        """Launch the next step, and return what the last one produced."""
        with torch.inference_mode(), _selecting(self.device):
            self._adapters.update()
            step, outputs = self._scheduler.schedule()
            if step:
                self.shards.forward(step.plan)
            outputs += self._commit()  # the device has the new step to work on meanwhile
            if step:
                self._in_flight = step, self.shards.sample(self._grammar_masks(step))
                self._counters.steps += 1
            if not self.overlaps:
                outputs += self._commit()

        for output in outputs:
            if output.finish_reason or output.error:
                del self._sequences[output.request_id]
        if not step and not outputs:
            time.sleep(_NAP_S)  # only an adapter or a grammar is awaited
        return outputs

    def add(self, request: Request) -> None:
        """Queue a request, or raise `RequestError`."""
        if request.id in self._sequences:
            raise RequestError(f"The request id {request.id!r} is in use")
        self._check(request)
        request = self._fill_defaults(request)
        sequence = Sequence(request, next(self._arrivals), self.limits.max_model_len)
        if request.grammar is not None:
            sequence.constraint = self._grammars.start(request)
        self._sequences[request.id] = sequence
        self._scheduler.add(sequence)

    def abort(self, request_id: str) -> None:
        """Free a request at once. No output follows, and an unknown id is ignored."""
        if sequence := self._sequences.pop(request_id, None):
            self._scheduler.finish(sequence)

    def set_pinned(self, refs: Collection[AdapterRef]) -> None:
        """Keep these adapters in the pool, and no others. Pins may take half of it."""
        self._adapters.set_pinned(refs)

    def forget(self, version: str) -> None:
        """Free a version's pages, host copy and cached prefixes, once its requests have ended."""
        self._adapters.forget(version)

    def status(self) -> EngineStatus:
        pool, adapters = self._pool, self._adapters
        return EngineStatus(
            num_running=len(self._scheduler.running),
            num_waiting=len(self._scheduler.waiting),
            kv_pages=pool.num_pages - pool.num_free - adapters.num_pages - self._prefixes.num_idle,
            cached_prefix_pages=self._prefixes.num_idle,
            adapter_pages=adapters.num_pages,
            free_pages=pool.num_free,
            pool_versions=adapters.versions(lambda adapter: adapter.resident),
            host_versions=adapters.versions(lambda adapter: adapter.in_host),
            running_versions=adapters.versions(lambda adapter: adapter.num_running),
            host_cache_bytes=adapters.host_bytes,
            counters=dataclasses.replace(
                self._counters, graph_steps=self.shards.local.runner.num_graph_steps
            ),
        )

    def close(self) -> None:
        """Stop the background threads and release the other shards."""
        self._grammars.close()
        self.shards.close()

    def _commit(self) -> list[Output]:
        if self._in_flight is None:
            return []
        (step, pending), self._in_flight = self._in_flight, None
        return self._scheduler.commit(step, pending.wait())

    @staticmethod
    def _grammar_masks(step: Step) -> dict[int, Ints]:
        return {
            chunk.batch_slot: sequence.constraint.mask()
            for chunk, sequence in zip(step.plan.chunks, step.sequences, strict=True)
            if sequence.constraint and chunk.samples and not sequence.finished
        }

    def _check(self, request: Request) -> None:
        spec, limit = self.description.spec, self.limits.max_model_len
        num_tokens, max_tokens = len(request.prompt_token_ids), request.params.max_tokens
        if num_tokens == 0:
            raise RequestError("The prompt is empty", "prompt")
        wanted = max(1 if max_tokens is None else max_tokens, request.params.min_tokens)
        if num_tokens + max(wanted, len(request.generated_token_ids)) > limit:
            raise RequestError(
                f"The prompt's {num_tokens} tokens and {wanted} of output exceed the maximum "
                f"context length of {limit} tokens",
                "max_tokens" if num_tokens < limit else "prompt",
            )
        if request.adapter is None:  # an adapter may add tokens, so its turn comes once it is read
            check_token_ids(request, spec.vocab_size)
        if request.prompt_embeddings is not None:
            shape = tuple(request.prompt_embeddings.shape)
            if shape != (num_tokens, spec.hidden_size):
                expected = f"[{num_tokens} tokens, {spec.hidden_size}]"
                raise RequestError(f"Prompt embeddings are {list(shape)}, not {expected}", "prompt")
            if request.params.prompt_logprobs is not None:
                raise RequestError("A prompt of embeddings has no logprobs", "prompt_logprobs")

    def _fill_defaults(self, request: Request) -> Request:
        params, description = request.params, self.description
        filled: dict[str, object] = {
            name: default
            for name, default in description.sampling_defaults.items()
            if getattr(params, name) is None
        }
        if params.seed is None:
            filled["seed"] = secrets.randbits(64)
        if not params.ignore_eos:
            filled["stop_token_ids"] = (*params.stop_token_ids, *description.stop_token_ids)
        return dataclasses.replace(request, params=params.model_copy(update=filled))


def _selecting(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the calling thread's current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
