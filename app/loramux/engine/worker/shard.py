"""One device's share of an engine: its weights, its pool, and what runs on them."""

import dataclasses
import logging
import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from subprocess import CalledProcessError
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from loramux.adapters.packing import PackedAdapter, pack_adapter
from loramux.adapters.ref import AdapterRef
from loramux.concurrency.fork_server import ForkServer
from loramux.config import EngineSettings
from loramux.engine.messages import EngineLimits
from loramux.engine.scheduling.adapter_manager import Transfer
from loramux.engine.scheduling.plan import Guidance, StepPlan
from loramux.engine.worker import sizing
from loramux.engine.worker.adapter_loader import AdapterLoader
from loramux.engine.worker.adapter_pages import AdapterPages, count_adapter_slots
from loramux.engine.worker.batch_buffer import BatchBuffer, BatchShape
from loramux.engine.worker.batch_slots import BatchSlots
from loramux.engine.worker.copies import to_device
from loramux.engine.worker.dora_gains import DoraGains
from loramux.engine.worker.graphs import StepGraphs, plan_shapes
from loramux.engine.worker.medusa import Medusa
from loramux.engine.worker.memory import Memory, ThreadStacks
from loramux.engine.worker.pending import PendingResult
from loramux.engine.worker.readers import Readers
from loramux.engine.worker.row_by_row import RowByRowRunner
from loramux.engine.worker.runner import Runner
from loramux.engine.worker.sampler import Sampler
from loramux.engine.worker.verifier import Verifier
from loramux.errors import SettingsError
from loramux.models.batch import TableBatch
from loramux.models.blocks.parts import Parts
from loramux.models.checkpoint import open_checkpoint
from loramux.models.decoder import Decoder
from loramux.models.description import ModelDescription
from loramux.models.formats.sharding import check_groups
from loramux.models.layout import ShardLayout
from loramux.models.parallel import TensorParallel
from loramux.standby import POOL, WEIGHTS
from loramux_kernels import select_kernels
from loramux_kernels.interface import Kernels
from loramux_kernels.operands import SILU, Product
from loramux_kernels.tiles import SGMV_TUNING_ROWS

logger = logging.getLogger(__name__)

_ADAPTER_READERS = ("loramux.adapters.registry.catalogue", "loramux.adapters.packing")

Message = TypeVar("Message")


class Peers(Protocol):
    """The other shards of the replica, which make the same calls in the same order."""

    def all_gather(self, message: Message) -> list[Message]: ...


class Shard:
    """Building one loads, sizes and compiles everything. All shards build theirs together."""

    def __init__(
        self,
        settings: EngineSettings,
        description: ModelDescription,
        device: torch.device,
        parallel: TensorParallel,
        peers: Peers,
    ) -> None:
        started_s, spec = time.monotonic(), description.spec
        parallel = dataclasses.replace(parallel, sums_in_order=settings.deterministic)
        self.device, self._parallel, self._peers = device, parallel, peers
        is_full, fp8_kv = settings.lora_sharding == "full", settings.kv_cache_dtype == "fp8"
        parts = Parts(
            checkpoint=open_checkpoint(
                description, settings.random_weights, device, settings.quantization
            ),
            layout=ShardLayout(spec, parallel, is_full, fp8_kv),
            kernels=_load_kernels(device, settings.deterministic),
            device=device,
            dtype=sizing.choose_dtype(settings.dtype, spec, device),
            num_positions=sizing.choose_model_len(settings, spec),
            side_stream=torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None,
        )
        check_groups(parts.checkpoint, parallel.size)
        # Started now, so that it is ready when the model is.
        self.fork_server = ForkServer(_ADAPTER_READERS) if device.type == "cuda" else None
        # cuBLAS takes its workspace now, or it might lie among the weights and hold their memory.
        torch.mm(*torch.ones(2, 16, 16, device=device))
        model = Decoder(parts)
        logger.info("Loaded %s in %.1f s", settings.model, time.monotonic() - started_s)

        num_pages = min(peers.all_gather(sizing.count_pages(settings, parts)))
        self.pool = _allocate_pool(num_pages, parts)
        self.cache = parts.layout.page.describe(parts.dtype)
        self.limits = EngineLimits(
            max_model_len=sizing.fit_model_len(settings, spec, self.cache, len(self.pool)),
            num_pages=len(self.pool),
            page_bytes=self.pool[0].nbytes,
            device=str(device),
            dtype=str(parts.dtype).removeprefix("torch."),
        )
        max_sequences = sizing.count_batch_slots(settings)
        batch_slots = BatchSlots(max_sequences, self.limits.max_model_len, self.cache, device)
        adapters = AdapterPages(
            self.pool, parts.layout, parts.kernels, count_adapter_slots(max_sequences)
        )
        buffer = BatchBuffer(parts, self.pool, batch_slots, adapters, settings.max_batch_tokens)
        medusa = Medusa(parts, model.head, adapters, settings.max_draft_tokens)
        graphs = None
        if parts.kernels.CAPTURABLE and device.type == "cuda":
            _compile_outside_graphs(parts, model, adapters)
            if settings.speculation != "off":
                medusa.compile(parts.dtype)
            if settings.cuda_graphs and parallel.capturable:
                graphs = _capture(settings, parts, model, buffer)
        sampler = Sampler(parts.kernels, batch_slots, settings.logprobs_mode != "raw_logprobs")
        verifier, readers = (
            Verifier(batch_slots, buffer, medusa),
            Readers(parts, batch_slots, adapters),
        )
        needs_single_rows = settings.deterministic and not parts.kernels.IS_INVARIANT
        self.runner = (RowByRowRunner if needs_single_rows else Runner)(
            model, batch_slots, adapters, buffer, sampler, verifier, readers, graphs
        )
        # The tables go too. They may lie in gaps that loading the weights left, and torch gives
        # the device back only whole segments, which may be a GB each.
        tables = Memory(self.runner, device, "changing", apart_from=[model, self.pool])
        self._memory: dict[str, list[Memory | ThreadStacks]] = {
            WEIGHTS: [Memory(model, device, "constant")],
            POOL: [Memory(self.pool, device, "lost"), tables],
        }
        if device.type == "cuda":
            self._memory[WEIGHTS].append(ThreadStacks())
        pack = _choose_packer(settings, description, parts, self.fork_server)
        gains = DoraGains(parts)
        self._exchange = gains.exchange
        self.loader = AdapterLoader(pack, gains, self.pool, adapters)
        logger.info(
            "Ready in %.1f s on %s in %s, with a pool of %s MiB and sequences of up to %s tokens",
            time.monotonic() - started_s,
            device,
            self.limits.dtype,
            f"{self.pool.nbytes / 2**20:,.0f}",
            f"{self.limits.max_model_len:,}",
        )

    def forward(self, plan: StepPlan) -> bool:
        """Returns whether a CUDA graph ran the step."""
        for copy in plan.page_copies:
            sources, targets = to_device(np.array(copy, np.int64), self.device)
            words = self.pool.view(torch.int32)
            words.index_copy_(0, targets, words.index_select(0, sources))
        return self.runner.forward(plan)

    def sample(self, guidance: Guidance) -> PendingResult:
        return self.runner.sample(guidance)

    def give_back(self, parts: frozenset[str]) -> None:
        """Nothing may be running, or in the pool."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        if self.runner.graphs:
            self.runner.graphs.forget()
        for memory in chain.from_iterable(self._memory[part] for part in parts):
            memory.give_back()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def take_back(self, parts: frozenset[str], is_whole: bool) -> str | None:
        """On every shard, or on none. Then it returns why not."""
        failure = None
        try:
            for memory in chain.from_iterable(self._memory[part] for part in parts):
                memory.take()
            if self.device.type == "cuda":
                torch.cuda.synchronize()  # DoRA's gains read the weights on another stream
            if is_whole and self.runner.graphs:
                self.runner.graphs.reserve_memory()
        except torch.OutOfMemoryError as error:
            failure = str(error)
        if failure := next(filter(None, self._peers.all_gather(failure)), None):
            self.give_back(parts)
        return failure

    def read(self, ref: AdapterRef) -> None:
        self.loader.read(ref)

    def upload(self, version: str, slot: int, pages: list[int]) -> None:
        self.loader.upload(version, slot, pages)

    def drop(self, version: str) -> None:
        self.loader.drop(version)

    def poll(self) -> list[Transfer]:
        """The transfers that have ended on any shard since the last call."""
        # Taken second, so that no read is reported ended before its message has gone.
        news = self._peers.all_gather((self.loader.poll(), self._exchange.take()))
        for sender, (_, messages) in enumerate(news):
            self._exchange.deliver(sender, messages)
        return [transfer for transfers, _ in news for transfer in transfers]

    def close(self) -> None:
        """Free the weights and the pool now, whoever still refers to this shard."""
        self.loader.close()
        if self.fork_server:
            self.fork_server.close()
        # The graphs go first: NCCL's teardown waits for every graph that recorded a collective.
        del self.runner, self.loader, self.pool, self._memory
        self._parallel.close()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()


def _load_kernels(device: torch.device, is_deterministic: bool) -> Kernels:
    """Launch one now, so that a machine that cannot build them fails before the weights load."""
    try:
        kernels = select_kernels(device, is_deterministic)
        kernels.activate_and_multiply(Product(torch.zeros(1, 32, device=device)), SILU)
    except (RuntimeError, OSError, CalledProcessError) as error:
        if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError):
            raise
        raise SettingsError(
            f"No kernel could be built for {device}: {error}. Triton needs a C compiler and "
            "Python.h while it runs: on Debian or Ubuntu, install gcc, libc6-dev and python3-dev",
            "device",
        ) from error
    return kernels


def _choose_packer(
    settings: EngineSettings, description: ModelDescription, parts: Parts, forks: ForkServer | None
) -> Callable[[str], PackedAdapter]:
    # As it was saved, whatever `quantization` says: an adapter's own copies are compared with it.
    base = open_checkpoint(description, settings.random_weights)
    pack = partial(
        pack_adapter, base=base, dtype=parts.dtype, with_heads=settings.speculation != "off"
    )
    if forks is None:
        return partial(pack, layout=parts.layout)
    # Neither a process group nor a GPU can be handed to another process.
    place = dataclasses.replace(parts.layout.parallel, group=None)
    layout = ShardLayout(
        description.spec, place, parts.layout.shards_lora, parts.layout.page.is_fp8
    )
    return partial(forks.call, partial(pack, layout=layout))


def _allocate_pool(num_pages: int, parts: Parts) -> Tensor:
    """[pages, elements of a page]"""
    layout, device = parts.layout, parts.device
    try:
        return torch.empty(
            num_pages, layout.page.count_elements(parts.dtype), dtype=parts.dtype, device=device
        )
    except RuntimeError as error:
        message = f"A pool of {num_pages} pages does not fit on {device}; lower pool_bytes. {error}"
        raise SettingsError(message, "pool_bytes") from None


def _capture(
    settings: EngineSettings, parts: Parts, model: Decoder, buffer: BatchBuffer
) -> StepGraphs:
    max_sequences, layout = sizing.count_batch_slots(settings), parts.layout
    shapes = list(plan_shapes(max_sequences, settings.max_batch_tokens, layout.shards_lora))
    max_rows = max(shape.num_rows for shape in shapes)
    hidden = model.embedding.weight.new_zeros(max_rows, layout.spec.hidden_size)

    def run(embeddings: Tensor, shape: BatchShape) -> Tensor:
        return model(embeddings, buffer.view(shape))

    buffer.clear()  # recording runs the model, which must find no work
    graphs = StepGraphs(run, hidden, shapes)
    torch.cuda.empty_cache()
    return graphs


def _compile_outside_graphs(parts: Parts, model: Decoder, adapters: AdapterPages) -> None:
    """Run each form of the embedding, the head and the draw once, so that none compiles later."""
    for num_rows in SGMV_TUNING_ROWS:
        tables = TableBatch(adapters.adapter_batch(np.zeros(num_rows, np.int32)), edits=[])
        token_ids = torch.zeros(num_rows, dtype=torch.int32, device=parts.device)
        model.head(model.embedding(token_ids, tables), tables)
    options = torch.zeros(1, 4, device=parts.device)
    for dtype in (parts.dtype, torch.float32):
        for vocab_size in (16, 17):  # Triton treats multiples of 16 apart
            logits = options.new_zeros(1, vocab_size, dtype=dtype)
            parts.kernels.sample(logits, options, token_ids.repeat(1, 2))
            parts.kernels.logprobs(logits, token_ids[:, None].long())
