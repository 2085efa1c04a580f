"""Gives a device's memory back, and takes it again, under tensors that stay as they are.

Every view of a tensor shares its storage, so resizing that to nothing and back leaves them all
sound. The addresses change, which means that CUDA graphs must be recorded anew.
"""

import ctypes
import gc
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

_CONTAINERS = (list, tuple, dict)
_PIECE_BYTES = 2**26  # torch rounds each pinned allocation up to a power of two
_LIMIT_STACK_SIZE = 0  # in the driver's `CUlimit`


class Memory:
    """All that `owner` holds on `device`. Unless its `contents` are lost, they wait on the host."""

    def __init__(
        self,
        owner: object,
        device: torch.device,
        contents: Literal["lost", "constant", "changing"],
        apart_from: object = (),
    ) -> None:
        owned, others = _find_storages(owner, device), _find_storages(apart_from, device)
        self._sizes = [(s, s.nbytes()) for address, s in owned.items() if address not in others]
        self._contents = contents
        self._copies: list[Tensor] = []

    def give_back(self) -> None:
        if self._contents != "lost" and not self._copies:
            self._sizes = [each for each in self._sizes if each[0].resizable()]  # numpy's are not
            # From a GPU, such a copy lands in pinned memory, and so returns at the bus's speed.
            self._copies = [each.to("cpu", copy=True, non_blocking=True) for each in self._pieces()]
        for storage, _ in self._sizes:
            storage.resize_(0)

    def take(self) -> None:
        for storage, size in self._sizes:
            storage.resize_(size)
        for copy, piece in zip(self._copies, self._pieces(), strict=False):
            piece.copy_(copy, non_blocking=True)
        if self._contents == "changing":
            self._copies = []

    def _pieces(self) -> Iterator[Tensor]:
        for storage, _ in self._sizes:
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            yield from whole.split(_PIECE_BYTES)


class ThreadStacks:
    """CUDA sets a stack aside for each thread that the current GPU could run: 277 MB on an H100.

    It enlarges them again for any kernel whose need is known from its code. If it refuses a new
    size, they stay as they are.
    """

    def __init__(self) -> None:
        self._driver, self._size = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t()
        self._driver.cuCtxGetLimit(ctypes.byref(self._size), _LIMIT_STACK_SIZE)

    def give_back(self) -> None:
        self._driver.cuCtxSetLimit(_LIMIT_STACK_SIZE, ctypes.c_size_t(0))

    def take(self) -> None:
        self._driver.cuCtxSetLimit(_LIMIT_STACK_SIZE, self._size)


def _find_storages(owner: object, device: torch.device) -> dict[int, torch.UntypedStorage]:
    storages = (each.untyped_storage() for each in _find_tensors(owner, set()))
    return {s.data_ptr(): s for s in storages if s.device == device and s.resizable()}


def _find_tensors(owner: object, seen: set[int]) -> Iterator[Tensor]:
    """Through containers and loramux's own objects, so that no block has to list its weights."""
    is_ours = type(owner).__module__.startswith("loramux")
    if isinstance(owner, Tensor):
        yield owner
    elif id(owner) not in seen and (is_ours or isinstance(owner, _CONTAINERS)):
        seen.add(id(owner))
        for each in gc.get_referents(owner):
            yield from _find_tensors(each, seen)
