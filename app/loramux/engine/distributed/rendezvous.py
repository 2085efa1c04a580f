"""How the shards of one engine find each other.

The groups here are private to the engine, so a program's own torch.distributed is left alone.
"""

import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
from torch import distributed
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from loramux.engine.distributed.channel import Channel
from loramux.models.parallel import TensorParallel

Address = tuple[str, int]

# Shards may download a large model at different speeds before their first collective.
_START_TIMEOUT = timedelta(hours=1)
# An idle follower waits for its next call for as long as it takes. A dead peer closes its
# connection, which ends the wait at once.
_IDLE_TIMEOUT = timedelta(days=3650)


@dataclass(frozen=True)
class Rendezvous:
    """A meeting place, which shard 0 opens and the others join."""

    store: Store
    address: Address
    host: str
    """The address at which the other shards can reach this one."""

    @classmethod
    def open(cls, host: str) -> Self:
        # Given no socket, the store would listen on every interface.
        listener = socket.create_server((host, 0))
        port = listener.getsockname()[1]
        store = TCPStore(
            host,
            port,
            is_master=True,
            timeout=_START_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return cls(store, (host, port), host)

    @classmethod
    def join(cls, address: Address, host: str) -> Self:
        return cls(TCPStore(*address, timeout=_START_TIMEOUT), address, host)

    def arrive(self, tp_rank: int) -> None:
        self.store.set(f"arrived/{tp_rank}", "")

    def has_arrived(self, tp_rank: int) -> bool:
        """Unlike connecting, this does not wait."""
        return self.store.check([f"arrived/{tp_rank}"])

    def connect_channel(self, tp_rank: int, size: int) -> Channel:
        """For plans and other small messages. Unlike NCCL, gloo notices a shard that has died."""
        group = self._gloo("orders", tp_rank, size)
        group._set_default_timeout(_IDLE_TIMEOUT)
        return Channel(group)

    def connect_tensors(self, tp_rank: int, size: int, device: torch.device) -> TensorParallel:
        """NCCL where each shard has a GPU of its own, which NCCL insists on; gloo otherwise."""
        if device.type == "cuda" and distributed.is_nccl_available():
            self.store.set(f"gpu/{tp_rank}", str(torch.cuda.get_device_properties(device).uuid))
            if len({self.store.get(f"gpu/{peer}") for peer in range(size)}) == size:
                options = distributed.ProcessGroupNCCL.Options()
                options._timeout = _START_TIMEOUT
                store = PrefixStore("tensors", self.store)
                group = distributed.ProcessGroupNCCL(store, tp_rank, size, options)
                return TensorParallel(tp_rank, size, group)
        return TensorParallel(tp_rank, size, self._gloo("tensors", tp_rank, size), capturable=False)

    def _gloo(self, name: str, tp_rank: int, size: int) -> Any:
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=self.host)]
        options._timeout = _START_TIMEOUT
        return gloo(PrefixStore(name, self.store), tp_rank, size, options)
