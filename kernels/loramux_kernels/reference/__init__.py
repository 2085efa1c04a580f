"""The kernels in plain PyTorch. `interface.py` has their contracts."""

from loramux_kernels.reference.attention import attention, prefill_tile_rows, rope_and_store
from loramux_kernels.reference.elementwise import add_rms_norm, silu_and_multiply
from loramux_kernels.reference.gemm import linear
from loramux_kernels.reference.sampling import sample
from loramux_kernels.reference.segmented import (
    adapter_rows,
    grouped_gemm,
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
    "grouped_gemm",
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
