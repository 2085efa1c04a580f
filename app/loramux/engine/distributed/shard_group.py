"""The shards of one replica, kept in step.

Shard 0 holds the scheduler. Whenever it calls a method of its own `Shard`, it first broadcasts that
method and its arguments, and every other shard makes the same call on its own.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar, TypeVarTuple

import torch

from loramux.adapters.ref import AdapterRef
from loramux.config import EngineSettings
from loramux.engine.distributed.channel import Channel
from loramux.engine.distributed.rendezvous import Address, Rendezvous
from loramux.engine.scheduling.adapter_manager import Transfer
from loramux.engine.scheduling.plan import Guidance, StepPlan, StepResult
from loramux.engine.worker import sizing
from loramux.engine.worker.shard import Shard
from loramux.errors import UnavailableError
from loramux.models.description import ModelDescription
from loramux.models.parallel import TensorParallel

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_IDLE_S = 0.001


class ShardGroup:
    """All the shards as one, seen from shard 0. `scheduling/shards.py` states the contract."""

    def __init__(
        self, settings: EngineSettings, device: str | None, rendezvous: Rendezvous | None
    ) -> None:
        assert rendezvous is not None or settings.tensor_parallel == 1
        self._size = settings.tensor_parallel
        self._device = sizing.choose_device(device or settings.device)
        self.description = ModelDescription.load(settings.model, settings.revision)
        self._channel, self.local = _start_shard(
            settings, self.description, 0, self._device, rendezvous
        )
        self.limits = self.local.limits
        self.scheduler_limits = sizing.limit_scheduler(
            settings, self.description.spec, self.local.cache, self.limits.num_pages, self._device
        )
        self.is_asynchronous = self._device.type == "cuda"
        self.num_graph_steps = 0
        self._peers_wait = False
        self._reports: defaultdict[str, list[Transfer]] = defaultdict(list)

    def forward(self, plan: StepPlan) -> None:
        """Most steps take this one broadcast: with no guidance to wait for, the others go on."""
        self._peers_wait = plan.awaits_guidance
        self._channel.send((Shard.forward if self._peers_wait else _forward_and_sample, (plan,)))
        self.num_graph_steps += self._on_this_shard(Shard.forward, plan)

    def sample(self, guidance: Guidance) -> Callable[[], StepResult]:
        call = self._on_every_shard if self._peers_wait else self._on_this_shard
        return call(Shard.sample, guidance).wait

    def give_back(self, parts: frozenset[str]) -> None:
        self._on_every_shard(Shard.give_back, parts)

    def take_back(self, parts: frozenset[str], is_whole: bool) -> None:
        if failure := self._on_every_shard(Shard.take_back, parts, is_whole):
            raise UnavailableError(f"The model stays asleep until its memory is free. {failure}")

    def read(self, ref: AdapterRef) -> None:
        self._on_every_shard(Shard.read, ref)

    def upload(self, version: str, slot: int, pages: list[int]) -> None:
        self._on_every_shard(Shard.upload, version, slot, pages)

    def drop(self, version: str) -> None:
        self._on_every_shard(Shard.drop, version)

    def poll(self) -> list[Transfer]:
        """The transfers that every shard has now finished."""
        finished = []
        for report in self._on_every_shard(Shard.poll):
            self._reports[report.version].append(report)
            if len(self._reports[report.version]) == self._size:
                finished.append(max(self._reports.pop(report.version), key=_worst_first))
        return finished

    def idle(self) -> None:
        time.sleep(_IDLE_S)

    def close(self) -> None:
        try:
            self._channel.send(None)
        finally:
            with _selecting(self._device):
                self.local.close()

    def _on_every_shard(
        self, method: Callable[[Shard, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Returns shard 0's result."""
        self._channel.send((method, arguments))
        return self._on_this_shard(method, *arguments)

    def _on_this_shard(
        self, method: Callable[[Shard, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        with torch.inference_mode(), _selecting(self._device):
            return method(self.local, *arguments)


def _forward_and_sample(shard: Shard, plan: StepPlan) -> None:
    """Without drafts, sampling has no collective that could wait for shard 0."""
    shard.forward(plan)
    shard.sample(Guidance({}, {}))


def follow(
    settings: EngineSettings,
    tp_rank: int,
    address: Address,
    host: str = "127.0.0.1",
    device: str | None = None,
) -> None:
    """Be shard `tp_rank` until shard 0 closes. Raises if it dies."""
    description = ModelDescription.load(settings.model, settings.revision)
    chosen = sizing.choose_device(device or settings.device, tp_rank)
    rendezvous = Rendezvous.join(address, host)
    channel, shard = _start_shard(settings, description, tp_rank, chosen, rendezvous)
    with torch.inference_mode(), _selecting(chosen):
        while call := channel.receive(sender=0):
            method, arguments = call
            method(shard, *arguments)
        shard.close()


def _start_shard(
    settings: EngineSettings,
    description: ModelDescription,
    tp_rank: int,
    device: torch.device,
    rendezvous: Rendezvous | None,
) -> tuple[Channel, Shard]:
    with torch.no_grad(), _selecting(device):
        channel, parallel = Channel(), TensorParallel()
        if rendezvous is not None:
            rendezvous.arrive(tp_rank)  # only now, since selecting a full GPU fails
            channel = rendezvous.connect_channel(tp_rank, settings.tensor_parallel)
            parallel = rendezvous.connect_tensors(tp_rank, settings.tensor_parallel, device)
            parallel.take_buffers(device)
        return channel, Shard(settings, description, device, parallel, channel)


def _selecting(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the calling thread's current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _worst_first(transfer: Transfer) -> tuple[bool, tuple[int, ...]]:
    """One shard's failure is everyone's, and the largest part sets the pages that all are given."""
    return transfer.error is not None, transfer.info[:2] if transfer.info else ()
