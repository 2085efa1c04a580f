"""The kernels in Triton. `interface.py` has their contracts.

Model dimensions are compile-time constants and batch sizes never are, so nothing compiles after
one batch of each kind has run. Offsets into the pool are 64-bit.
"""

from loramux_kernels.gpu.adapter_rows import adapter_rows
from loramux_kernels.gpu.attention import attention, prefill_tile_rows
from loramux_kernels.gpu.causal_conv import causal_conv
from loramux_kernels.gpu.delta_rule import delta_rule
from loramux_kernels.gpu.dequantize import dequantize
from loramux_kernels.gpu.elementwise import (
    add_rms_norm,
    finish_product,
    quantize_rows,
)
from loramux_kernels.gpu.experts import combine_experts, grouped_gemm, routed_tiles
from loramux_kernels.gpu.fp8 import multiplies_fp8
from loramux_kernels.gpu.gated_expand import GATED_EXPAND_ROWS, expand_and_activate
from loramux_kernels.gpu.gates import activate_and_multiply, gate_heads
from loramux_kernels.gpu.gemm import linear
from loramux_kernels.gpu.quantized_gemm import quantized_grouped_gemm, quantized_linear
from loramux_kernels.gpu.rope import rope_and_store
from loramux_kernels.gpu.sampling import logprobs, sample
from loramux_kernels.gpu.sgmv import lora_expand, lora_shrink, lora_tile_rows

CAPTURABLE = True
IS_INVARIANT = False
SPLITS_KEYS = True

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
