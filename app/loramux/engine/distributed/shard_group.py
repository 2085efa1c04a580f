"""Shard 0 gives orders, and every shard carries them out in the same sequence."""

import pickle
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from loramux.adapters.ref import AdapterRef
from loramux.config import EngineSettings
from loramux.engine.distributed.rendezvous import Address, Rendezvous
from loramux.engine.scheduling.adapter_manager import Transfer
from loramux.engine.scheduling.plan import StepPlan
from loramux.engine.worker import sizing
from loramux.engine.worker.runner import PendingResult
from loramux.engine.worker.shard import Shard
from loramux.models.description import ModelDescription
from loramux.models.parallel import TensorParallel
from loramux_kernels.tiles import Ints

_FIRST_MESSAGE_BYTES = 16384  # a decode step's plan fits, and so takes one broadcast


class ShardGroup:
    """All the shards as one, seen from shard 0."""

    def __init__(
        self,
        settings: EngineSettings,
        description: ModelDescription,
        device: torch.device,
        rendezvous: Rendezvous | None,
    ) -> None:
        self._size = settings.tensor_parallel
        self._orders, self.local = _start_shard(settings, description, 0, device, rendezvous)
        self._reports: defaultdict[str, list[Transfer]] = defaultdict(list)

    def forward(self, plan: StepPlan) -> None:
        self._order("forward", plan)
        self.local.runner.forward(plan)

    def sample(self, masks: Mapping[int, Ints]) -> PendingResult:
        self._order("sample", masks)
        return self.local.runner.sample(masks)

    def read(self, ref: AdapterRef) -> None:
        self._order("read", ref)
        self.local.loader.read(ref)

    def upload(self, version: str, slot: int, pages: list[int]) -> None:
        self._order("upload", version, slot, pages)
        self.local.loader.upload(version, slot, pages)

    def drop(self, version: str) -> None:
        self._order("drop", version)
        self.local.loader.drop(version)

    def poll(self) -> list[Transfer]:
        """The transfers that every shard has now finished."""
        self._order("poll")
        reports = self.local.loader.poll()
        for tp_rank in range(1, self._size):
            reports += _broadcast(self._orders, tp_rank)
        finished = []
        for report in reports:
            self._reports[report.version].append(report)
            if len(self._reports[report.version]) == self._size:
                finished.append(max(self._reports.pop(report.version), key=_worst_first))
        return finished

    def close(self) -> None:
        self.local.close()
        self._order("close")

    def _order(self, *order: object) -> None:
        if self._orders is not None:
            _broadcast(self._orders, 0, order)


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
    with torch.no_grad():
        orders, shard = _start_shard(settings, description, tp_rank, chosen, rendezvous)
    with torch.inference_mode():
        while True:
            match _broadcast(orders, 0):
                case ("forward", plan):
                    shard.runner.forward(plan)
                case ("sample", masks):
                    shard.runner.sample(masks)
                case ("read", ref):
                    shard.loader.read(ref)
                case ("upload", version, slot, pages):
                    shard.loader.upload(version, slot, pages)
                case ("drop", version):
                    shard.loader.drop(version)
                case ("poll",):
                    for sender in range(1, settings.tensor_parallel):
                        _broadcast(
                            orders, sender, shard.loader.poll() if sender == tp_rank else None
                        )
                case ("close",):
                    shard.close()
                    return


def _start_shard(
    settings: EngineSettings,
    description: ModelDescription,
    tp_rank: int,
    device: torch.device,
    rendezvous: Rendezvous | None,
) -> tuple[Any, Shard]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    orders, parallel = None, TensorParallel()
    if rendezvous is not None:
        orders = rendezvous.connect_orders(tp_rank, settings.tensor_parallel)
        parallel = rendezvous.connect_tensors(tp_rank, settings.tensor_parallel, device)

    def least(number: int) -> int:
        """Through gloo, which notices a shard that died while loading. NCCL would wait for it."""
        if orders is None:
            return number
        return int(min(_broadcast(orders, sender, number) for sender in range(parallel.size)))

    return orders, Shard(settings, description, device, parallel, least)


def _worst_first(transfer: Transfer) -> tuple[bool, tuple[int, ...]]:
    """One shard's failure is everyone's, and the largest part sets the pages that all are given."""
    return transfer.error is not None, transfer.info[:2] if transfer.info else ()


def _broadcast(group: Any, sender: int, message: object = None) -> Any:
    """Send `message` from `sender` to the others; everyone calls this, and all return it."""
    is_sender = group.rank() == sender
    payload = pickle.dumps(message) if is_sender else b""
    framed = len(payload).to_bytes(8) + payload
    data = bytearray(framed.ljust(_FIRST_MESSAGE_BYTES, b"\0"))
    group.broadcast(torch.frombuffer(data, dtype=torch.uint8)[:_FIRST_MESSAGE_BYTES], sender).wait()
    size = 8 + int.from_bytes(data[:8])
    if size > _FIRST_MESSAGE_BYTES:
        data = data.ljust(size, b"\0")
        rest = torch.frombuffer(data, dtype=torch.uint8)[_FIRST_MESSAGE_BYTES:]
        group.broadcast(rest, sender).wait()
    return message if is_sender else pickle.loads(data[8:size])
