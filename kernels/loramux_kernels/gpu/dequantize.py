"""From a `QuantizedWeight`'s codes to floats, one block of inputs at a time.

The products call these helpers on their way to the tensor cores. The kernel at the end writes a
whole weight out instead.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels import operands
from loramux_kernels.gpu import nibbles
from loramux_kernels.gpu.card import find_card
from loramux_kernels.gpu.fp8 import from_fp8, portable
from loramux_kernels.operands import QuantizedWeight

BLOCK = tl.constexpr(operands.NIBBLE_BLOCK)
HALF = tl.constexpr(operands.NIBBLE_BLOCK // 2)

# A kernel takes a `QuantizedWeight`'s tensors as one tuple, which these index.
CODES, SCALES, ZEROS, ROW_SCALES = map(tl.constexpr, range(4))


@dataclass(frozen=True)
class Encoding:
    """All that a kernel is compiled for, of a weight and of the type that it is decoded to."""

    num_outputs: int
    num_inputs: int
    num_blocks: int
    fills_blocks: bool
    row_bytes: int
    depth: int
    """Inputs in one product. With one scale for them all, the weights stay in registers."""
    group_size: int
    num_groups: int
    rows_per_scale: int
    is_4_bit: bool
    table: tuple[float, ...] | None
    is_on_gpu: bool
    ptx: str | None
    offset: float
    """What decoding adds to a code's value."""


def describe(
    weight: QuantizedWeight, dtype: torch.dtype
) -> tuple[tuple[Tensor | None, ...], Encoding]:
    """A weight as two arguments of a kernel."""
    is_on_gpu = find_card(weight.codes.device) is not None
    has_ptx = weight.is_4_bit and is_on_gpu and dtype in nibbles.INTEGER_OFFSETS
    offset = 0.0
    if weight.is_4_bit and weight.table is None:
        offset = 8 + (nibbles.INTEGER_OFFSETS[dtype] if has_ptx else 0.0)
    encoding = Encoding(
        weight.num_outputs,
        weight.num_inputs,
        triton.cdiv(weight.num_inputs, operands.NIBBLE_BLOCK),
        weight.num_inputs % operands.NIBBLE_BLOCK == 0,
        weight.codes.shape[-1],
        min(weight.group_size, operands.NIBBLE_BLOCK // 2),
        weight.group_size,
        triton.cdiv(weight.num_inputs, weight.group_size),
        weight.rows_per_scale,
        weight.is_4_bit,
        weight.table,
        is_on_gpu,
        nibbles.decoder(weight.table, dtype) if has_ptx else None,
        offset,
    )
    tensors = (weight.codes, weight.scales, weight.zeros, weight.row_scales)
    return tuple(map(portable, tensors)), encoding


@triton.jit
def load_inputs(ptrs: tl.tensor, inputs: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Zeros past the last input. A mask is slower, so only a last block that is short has one."""
    return tl.load(ptrs) if E.fills_blocks else tl.load(ptrs, inputs < E.num_inputs, other=0.0)


@triton.jit
def _load_through_words(ptr: tl.tensor, places: tl.tensor) -> tl.tensor:
    """`tl.load(ptr + places)`, by way of the 32-bit word that holds each element.

    Triton prefetches nothing smaller for a later turn of a loop, which then waits for memory.
    """
    dtype: tl.constexpr = ptr.dtype.element_ty
    BITS: tl.constexpr = dtype.primitive_bitwidth
    words = tl.load(ptr.to(tl.pointer_type(tl.int32)) + places // (32 // BITS))
    bits = words >> (places % (32 // BITS) * BITS).to(tl.int32)
    return bits.to(tl.int16 if BITS == 16 else tl.int8).to(dtype, bitcast=True)


@triton.jit
def load_by_group(
    ptr: tl.tensor,
    expert: tl.tensor,
    outputs: tl.tensor,
    group: tl.tensor,
    E: tl.constexpr,
    PREFETCHES: tl.constexpr = False,
) -> tl.tensor:
    """One group's scales or zeros."""
    COLUMNS: tl.constexpr = E.num_outputs // E.rows_per_scale
    if not E.fills_blocks:
        group = tl.minimum(group, E.num_groups - 1)
    ptr += (expert * E.num_groups + group) * COLUMNS
    if PREFETCHES and ptr.dtype.element_ty.primitive_bitwidth < 32 and COLUMNS % 4 == 0:
        values = _load_through_words(ptr, outputs // E.rows_per_scale)
    else:
        values = tl.load(ptr + outputs // E.rows_per_scale)
    if values.dtype == tl.uint8 or values.dtype == tl.float8e4nv:
        values = from_fp8(values)
    return values


@triton.jit
def _rescale(
    values: tl.tensor,
    weight: tl.tuple,
    expert: tl.tensor,
    outputs: tl.tensor,
    start: tl.tensor,
    E: tl.constexpr,
) -> tl.tensor:
    """Apply the zeros and scales to the [outputs, depth] values of the inputs from `start` on."""
    group = start // E.group_size
    dtype: tl.constexpr = values.dtype
    # With larger groups, doing so made Triton pass the weights through shared memory.
    PREFETCHES: tl.constexpr = E.depth < HALF
    if weight[ZEROS] is not None:
        zeros = load_by_group(weight[ZEROS], expert, outputs, group, E, PREFETCHES)
        values -= (zeros.to(tl.float32) + E.offset).to(dtype)[:, None]
    elif E.offset != 0:
        values -= E.offset
    if weight[SCALES] is not None:
        scales = load_by_group(weight[SCALES], expert, outputs, group, E, PREFETCHES)
        values *= scales.to(dtype)[:, None]
    return values


@triton.jit
def _decode_nibbles(codes: tl.tensor, dtype: tl.constexpr, E: tl.constexpr) -> tl.tensor:
    """What `nibbles.py` does faster, for the types and the interpreter that it cannot serve."""
    values = codes.to(tl.float32)
    if E.table is not None:
        for code in tl.static_range(16):
            values = tl.where(codes == code, E.table[code], values)
    return values.to(dtype)


@triton.jit
def _load_bytes(
    row_ptrs: tl.tensor, start: tl.tensor, dtype: tl.constexpr, E: tl.constexpr
) -> tl.tensor:
    DEPTH: tl.constexpr = E.depth
    inputs = start + tl.arange(0, DEPTH)[None, :]
    codes = load_inputs(row_ptrs + inputs, inputs, E)
    if codes.dtype != tl.int8:
        codes = from_fp8(codes)
    return codes.to(dtype)


@triton.jit
def load_pair(
    weight: tl.tuple,
    expert: tl.tensor,
    outputs: tl.tensor,
    block: tl.tensor,
    first: tl.constexpr,
    dtype: tl.constexpr,
    E: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """[outputs, depth] from each half of a block of inputs, from that half's `first` on.

    Row scales are left out.
    """
    DEPTH: tl.constexpr = E.depth
    row_ptrs = weight[CODES] + (expert * E.num_outputs + outputs)[:, None] * E.row_bytes
    start = block * BLOCK + first
    if E.is_4_bit:
        packed = tl.load(row_ptrs + block * HALF + first + tl.arange(0, DEPTH)[None, :])
        if E.ptx is not None:
            lower, upper = tl.inline_asm_elementwise(
                E.ptx, "=r,=r,h", [packed], (dtype.value, dtype.value), is_pure=True, pack=2
            )
        else:
            lower = _decode_nibbles(packed & 15, dtype, E)
            upper = _decode_nibbles(packed >> 4, dtype, E)
    else:
        lower = _load_bytes(row_ptrs, start, dtype, E)
        upper = _load_bytes(row_ptrs, start + HALF, dtype, E)
    lower = _rescale(lower, weight, expert, outputs, start, E)
    if E.group_size < BLOCK:  # otherwise the compiler now sees that both load the same scales
        start += HALF
    return lower, _rescale(upper, weight, expert, outputs, start, E)


@triton.jit
def _dequantize_kernel(
    weight: tl.tuple, out_ptr: tl.tensor, E: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr
) -> None:
    block = tl.program_id(0)
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    outputs = (tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)) % E.num_outputs
    DEPTH: tl.constexpr = E.depth
    for first in tl.static_range(0, HALF, DEPTH):
        pair = load_pair(weight, 0, outputs, block, first, dtype, E)
        for half in tl.static_range(2):
            values = pair[half]
            if weight[ROW_SCALES] is not None:
                values = (values * tl.load(weight[ROW_SCALES] + outputs)[:, None]).to(dtype)
            inputs = (2 * block + half) * HALF + first + tl.arange(0, DEPTH)[None, :]
            out_ptrs = out_ptr + outputs[:, None].to(tl.int64) * E.num_inputs + inputs
            tl.store(out_ptrs, values, mask=inputs < E.num_inputs)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    out = weight.codes.new_empty(weight.num_outputs, weight.num_inputs, dtype=dtype)
    pointers, encoding = describe(weight, dtype)
    grid = encoding.num_blocks, triton.cdiv(len(out), 64)
    _dequantize_kernel[grid](pointers, out, encoding, BLOCK_OUTPUTS=64)
    return out
