"""The kernels in plain PyTorch. `interface.py` has their contracts."""

from loramux_kernels.reference.attention import attention, prefill_tile_rows, rope_and_store
from loramux_kernels.reference.elementwise import (
    add_rms_norm,
    finish_product,
    quantize_rows,
    silu_and_multiply,
)
from loramux_kernels.reference.gemm import (
    dequantize,
    grouped_gemm,
    linear,
    multiplies_fp8,
    quantized_grouped_gemm,
    quantized_linear,
)
from loramux_kernels.reference.sampling import sample
from loramux_kernels.reference.segmented import (
    adapter_rows,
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
    "dequantize",
    "finish_product",
    "grouped_gemm",
    "linear",
    "lora_expand",
    "lora_shrink",
    "lora_tile_rows",
    "multiplies_fp8",
    "prefill_tile_rows",
    "quantize_rows",
    "quantized_grouped_gemm",
    "quantized_linear",
    "rope_and_store",
    "routed_tiles",
    "sample",
    "silu_and_multiply",
]
