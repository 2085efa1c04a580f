"""Small copies between host and device that make neither wait for the other."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """A snapshot of `array` that `device` can read in its own time, with `non_blocking=True`."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor.clone()


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


def to_host(tensor: Tensor) -> Tensor:
    """On a GPU, the result is valid only once an event recorded after this call has passed."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)
