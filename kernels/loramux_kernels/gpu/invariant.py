"""The Triton kernels for `deterministic`: a token has the same bits in any batch and any chunk.

Floating-point sums depend on their order, and the usual kernels choose an order by the size of the
batch. These are the few that do, each held to one order. The rest work row by row as they are.
"""

import sys
from functools import partial
from types import SimpleNamespace
from typing import cast

import torch

from loramux_kernels import gpu
from loramux_kernels.attention_lists import decode_tile_rows
from loramux_kernels.gpu.quantized_gemm import unsplit_quantized_linear
from loramux_kernels.gpu.unsplit_gemm import unsplit_linear
from loramux_kernels.interface import Kernels


def _prefill_tile_rows(queries_per_kv_head: int, head_dim: int, dtype: torch.dtype) -> int:
    """A decode's, so that a prompt's attention runs the very same machine code."""
    return decode_tile_rows(queries_per_kv_head)


_REPLACED = {
    "IS_INVARIANT": True,
    "SPLITS_KEYS": False,
    "GATED_EXPAND_ROWS": sys.maxsize,
    "linear": unsplit_linear,
    "quantized_linear": unsplit_quantized_linear,
    "lora_shrink": partial(gpu.lora_shrink, lines_per_split=8),
    "prefill_tile_rows": _prefill_tile_rows,
    "delta_rule": partial(gpu.delta_rule, token_by_token=True),
}
INVARIANT = cast(Kernels, SimpleNamespace(**vars(gpu) | _REPLACED))
