"""The kernels in plain PyTorch. `interface.py` has their contracts."""

from loramux_kernels.twins.attention import attention, prefill_tile_rows, rope_and_store
from loramux_kernels.twins.elementwise import add_rms_norm, silu_and_multiply
from loramux_kernels.twins.linear import linear
from loramux_kernels.twins.sampling import sample
from loramux_kernels.twins.segmented import (
    adapter_rows,
    expert_matmul,
    lora_expand,
    lora_shrink,
    lora_tile_rows,
    routed_tiles,
)

CAPTURABLE = False

__all__ = [
    "CAPTURABLE",
    "adapter_rows",
    "add_rms_norm",
    "attention",
    "expert_matmul",
    "linear",
    "lora_expand",
    "lora_shrink",
    "lora_tile_rows",
    "prefill_tile_rows",
    "rope_and_store",
    "routed_tiles",
    "sample",
    "silu_and_multiply",
]
