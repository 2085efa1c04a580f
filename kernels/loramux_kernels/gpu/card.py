"""What the launchers need to know of the GPU that they launch on."""

import functools
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    capability: tuple[int, int]
    shared_bytes: int
    """The most shared memory that one program may have."""
    num_multiprocessors: int


@functools.cache
def find_card(device: torch.device) -> Card | None:
    """None under Triton's interpreter."""
    if device.type != "cuda":
        return None
    properties: Any = torch.cuda.get_device_properties(device)
    return Card(
        (properties.major, properties.minor),
        properties.shared_memory_per_block_optin,
        properties.multi_processor_count,
    )
