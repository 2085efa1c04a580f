"""The collectives that join the shards of one model."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_WARM_UP_ELEMENTS = (2**8, 2**16, 2**22)


@dataclass(frozen=True)
class TensorParallel:
    """One shard's place among its peers. The default is a model in one piece."""

    tp_rank: int = 0
    size: int = 1
    group: Any = None
    """A torch.distributed back end: NCCL, or gloo."""
    capturable: bool = True
    """Whether a CUDA graph can record the group's collectives."""
    sums_in_order: bool = False
    """Otherwise the order in which three shards or more are summed depends on a row's place."""

    def share(self, count: int) -> slice:
        """This shard's part of `count` items. The last parts may be shorter."""
        largest = -(-count // self.size)
        return slice(min(self.tp_rank * largest, count), min((self.tp_rank + 1) * largest, count))

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the shards, in place."""
        if self.sums_in_order and self.size > 2:
            x.copy_(reduce(torch.add, self.all_gather(x)))
        elif self.group is not None:
            self.group.allreduce([x]).wait()
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Stack every shard's `x` along a new first dimension."""
        if self.group is None:
            return x[None]
        gathered = x.new_empty(self.size, *x.shape)
        self.group.allgather([list(gathered)], [x.contiguous()]).wait()
        return gathered

    def join_columns(self, x: Tensor, width: int) -> Tensor:
        """From each shard's `share` of `width` columns, to them all."""
        if self.size == 1:
            return x
        missing = -(-width // self.size) - x.shape[1]
        padded = functional.pad(x, (0, missing)) if missing else x
        return self.all_gather(padded).transpose(0, 1).flatten(1)[:, :width].contiguous()

    def take_buffers(self, device: torch.device) -> None:
        """Make NCCL allocate its memory now, before the pool is sized from what is left.

        It connects each of its algorithms on first use, and chooses among them by size.
        """
        for num_elements in _WARM_UP_ELEMENTS if device.type == "cuda" else _WARM_UP_ELEMENTS[:1]:
            self.all_gather(self.all_reduce(torch.zeros(num_elements, device=device)))

    def close(self) -> None:
        """Call this once no CUDA graph holds the group's collectives."""
        if self.group is not None:
            self.group.shutdown()
