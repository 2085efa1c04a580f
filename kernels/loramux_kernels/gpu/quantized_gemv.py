"""GEMV on int4 weights: the product for a single row.

The GEMM fills every multiprocessor's shared memory until it ends, so the LoRA kernels that should
run beside it wait. This kernel needs no tensor cores, and its programs are small and brief.

A thread takes one *piece* of several outputs: 16 bytes of codes, which are 16 inputs in each half
of a block. No group is smaller, so zeros and scales apply once to each piece's sum:

    y[n] = sum over pieces((codes . x - zero * sum(x)) * scale)
"""

import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels import operands
from loramux_kernels.gpu import nibbles
from loramux_kernels.gpu.dequantize import (
    BLOCK,
    CODES,
    HALF,
    ROW_SCALES,
    SCALES,
    ZEROS,
    describe,
    load_by_group,
)
from loramux_kernels.operands import QuantizedWeight

PIECE = tl.constexpr(operands.MIN_GROUP_SIZE)
TO_FLOAT32, FLOAT32_OFFSET = tl.constexpr(nibbles.TO_FLOAT32), tl.constexpr(nibbles.FLOAT32_OFFSET)

# On an H100, an 8B Llama's layers with one adapter took 2.9 ms, and 3.6 with the GEMM. From 2 to 8
# outputs and from 2 to 4 warps were within 0.3 ms. Prefetching through shared memory took 4.0.
_OUTPUTS_PER_PROGRAM, _NUM_WARPS = 4, 4


@triton.jit
def _load_x(x_ptr: tl.tensor, starts: tl.tensor, is_real: tl.tensor, E: tl.constexpr) -> tl.tensor:
    inputs = tl.multiple_of(starts, PIECE)[:, None] + tl.arange(0, PIECE)[None, :]
    inside = is_real[:, None] & (inputs < E.num_inputs)
    return tl.load(x_ptr + inputs, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _decode(packed: tl.tensor, E: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each byte's lower and upper code, plus FLOAT32_OFFSET."""
    if E.is_on_gpu:
        lower, upper = tl.inline_asm_elementwise(
            TO_FLOAT32, "=r," * 8 + "r", [packed], (tl.float32, tl.float32), is_pure=True, pack=4
        )
    else:
        lower, upper = (packed & 15) + FLOAT32_OFFSET, (packed >> 4) + FLOAT32_OFFSET
    return lower, upper


@triton.jit
def _multiply_pieces(
    values: tl.tensor,
    x: tl.tensor,
    weight: tl.tuple,
    output: tl.tensor,
    groups: tl.tensor,
    E: tl.constexpr,
) -> tl.tensor:
    """From one output's decoded codes and x, both [pieces, PIECE], to float32 [pieces]."""
    zeros = FLOAT32_OFFSET + 8
    if weight[ZEROS] is not None:
        zeros += load_by_group(weight[ZEROS], 0, output, groups, E).to(tl.float32)
    sums = tl.sum(values * x, axis=1) - zeros * tl.sum(x, axis=1)
    if weight[SCALES] is not None:
        sums *= load_by_group(weight[SCALES], 0, output, groups, E).to(tl.float32)
    return sums


@triton.jit
def _quantized_gemv_kernel(
    x_ptr: tl.tensor,
    weight: tl.tuple,
    out_ptr: tl.tensor,
    E: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_PIECES: tl.constexpr,
) -> None:
    """Each output has tensors of its own. As one, Triton moves them through shared memory."""
    first_output = tl.program_id(0).to(tl.int64) * BLOCK_OUTPUTS
    NUM_PIECES: tl.constexpr = E.row_bytes // PIECE
    totals = (tl.zeros((BLOCK_PIECES,), tl.float32),) * BLOCK_OUTPUTS
    for first_piece in range(0, NUM_PIECES, BLOCK_PIECES):
        # Pieces past the end repeat the last one, and meet zeros in x.
        pieces = first_piece + tl.arange(0, BLOCK_PIECES)
        first_bytes = tl.minimum(pieces, NUM_PIECES - 1) * PIECE
        code_ptrs = weight[CODES] + first_bytes[:, None] + tl.arange(0, PIECE)[None, :]
        starts = first_bytes // HALF * BLOCK + first_bytes % HALF
        lower_groups = starts // E.group_size
        upper_groups = lower_groups + HALF // E.group_size
        lower_x = _load_x(x_ptr, starts, pieces < NUM_PIECES, E)
        upper_x = _load_x(x_ptr, starts + HALF, pieces < NUM_PIECES, E)
        packed = ()
        for index in tl.static_range(BLOCK_OUTPUTS):  # first, so that all are in flight at once
            row_ptrs = code_ptrs + (first_output + index) * E.row_bytes
            codes = tl.load(row_ptrs, eviction_policy="evict_first")
            packed += (codes,)  # type: ignore[assignment]
        for index in tl.static_range(BLOCK_OUTPUTS):
            output = first_output + index
            lower, upper = _decode(packed[index], E)
            total = totals[0] + _multiply_pieces(lower, lower_x, weight, output, lower_groups, E)
            total += _multiply_pieces(upper, upper_x, weight, output, upper_groups, E)
            totals = totals[1:] + (total,)  # noqa: RUF005 (Triton has no unpacking)
    for index in tl.static_range(BLOCK_OUTPUTS):
        y = tl.sum(totals[index])
        if weight[ROW_SCALES] is not None:
            y *= tl.load(weight[ROW_SCALES] + first_output + index)
        tl.store(out_ptr + first_output + index, y.to(out_ptr.dtype.element_ty))


def suits_gemv(x: Tensor, weight: QuantizedWeight) -> bool:
    is_int4 = weight.is_4_bit and weight.table is None
    return len(x) == 1 and is_int4 and weight.num_outputs % _OUTPUTS_PER_PROGRAM == 0


def quantized_gemv(x: Tensor, weight: QuantizedWeight) -> Tensor:
    out = x.new_empty(1, weight.num_outputs)
    pointers, encoding = describe(weight, x.dtype)
    _quantized_gemv_kernel[(weight.num_outputs // _OUTPUTS_PER_PROGRAM,)](
        x,
        pointers,
        out,
        encoding,
        BLOCK_OUTPUTS=_OUTPUTS_PER_PROGRAM,
        BLOCK_PIECES=32 * _NUM_WARPS,
        num_warps=_NUM_WARPS,
    )
    return out
