"""The kernels in plain PyTorch. `interface.py` has their contracts."""

from loramux_kernels.reference.attention import attention, prefill_tile_rows, rope_and_store
from loramux_kernels.reference.elementwise import (
    activate_and_multiply,
    add_rms_norm,
    combine_experts,
    finish_product,
    gate_heads,
    quantize_rows,
)
from loramux_kernels.reference.gemm import (
    dequantize,
    grouped_gemm,
    linear,
    multiplies_fp8,
    quantized_grouped_gemm,
    quantized_linear,
)
from loramux_kernels.reference.recurrent import causal_conv, delta_rule
from loramux_kernels.reference.sampling import logprobs, sample
from loramux_kernels.reference.segmented import (
    adapter_rows,
    expand_and_activate,
    lora_expand,
    lora_shrink,
    lora_tile_rows,
    routed_tiles,
)

CAPTURABLE = False
IS_INVARIANT = False
SPLITS_KEYS = False
GATED_EXPAND_ROWS = 16

__all__ = [
    "CAPTURABLE",
    "GATED_EXPAND_ROWS",
    "IS_INVARIANT",
    "SPLITS_KEYS",
    "activate_and_multiply",
    "adapter_rows",
    "add_rms_norm",
    "attention",
    "causal_conv",
    "combine_experts",
    "delta_rule",
    "dequantize",
    "expand_and_activate",
    "finish_product",
    "gate_heads",
    "grouped_gemm",
    "linear",
    "logprobs",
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
]
