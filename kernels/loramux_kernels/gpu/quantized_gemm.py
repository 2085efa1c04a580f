"""GEMM on quantised weights, for a dense layer and for experts.

    weights            activations   rows       runs as
    FP8, a scale a row  FP8          over 16    cuBLAS, with the scales left to the next kernel
    any other FP8       FP8          any        Triton, rescaling its sums after each block
    int4                16 bits      one        `quantized_gemv.py`
    any                 16 bits      few        Triton, decoding weights in registers; split-K
    any                 16 bits      many       the weight written out in 16 bits, then cuBLAS

The Triton kernels compute W @ x.T. The weights are on the left because Hopper's tensor cores take
only that operand from registers, which is where decoding leaves it.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels.gpu.card import find_card
from loramux_kernels.gpu.common import EXPERT, TILE_COLUMNS, tile_rows
from loramux_kernels.gpu.dequantize import (
    BLOCK,
    CODES,
    HALF,
    ROW_SCALES,
    SCALES,
    dequantize,
    describe,
    load_by_group,
    load_inputs,
    load_pair,
)
from loramux_kernels.gpu.fp8 import from_fp8, portable
from loramux_kernels.gpu.quantized_gemv import quantized_gemv, suits_gemv
from loramux_kernels.operands import (
    FP8_HEADROOM,
    NIBBLE_BLOCK,
    Activations,
    Product,
    QuantizedWeight,
)
from loramux_kernels.tiles import Tiles


class _Tiling(NamedTuple):
    rows: int
    outputs: int
    num_warps: int
    num_stages: int
    min_programs: int = 0
    """The inputs are split among programs until there are this many."""


# By the most rows that each is for. Tuned on an H100, where the layers of an 8B Llama in int4 took
# 2.0, 2.4, 3.1 and 4.4 ms at 1, 32, 64 and 128 rows. Writing them out in 16 bits takes 6.5 ms.
_WEIGHT_ONLY = {
    16: _Tiling(16, 128, 4, 3, 512),
    32: _Tiling(32, 64, 4, 4, 256),
    64: _Tiling(64, 128, 4, 3, 190),
    512: _Tiling(128, 128, 8, 3, 90),
}
# With small groups the tallest takes up to 120 KiB of shared memory, and sm_86 and sm_89 have 99.
_WEIGHT_ONLY_BYTES = 120 * 1024
_ON_SMALL_CARDS = _WEIGHT_ONLY | {512: _WEIGHT_ONLY[512]._replace(num_stages=2)}
# Decoding each weight once for 256 rows took a fifth less time, and only Hopper has room for it.
_TALL_BYTES = 220 * 1024
_TALL_4_BIT = {most_rows: _WEIGHT_ONLY[most_rows] for most_rows in (16, 32, 64)} | {
    128: _WEIGHT_ONLY[512],
    256: _Tiling(256, 128, 8, 3, 90),
    1024: _Tiling(256, 128, 8, 3, 256),
}
# Experts' inputs are not split. On gpt-oss 20b's, this took 168 µs to the dense tiling's 223.
_FOR_EXPERTS = {_WEIGHT_ONLY[32]: _Tiling(32, 128, 4, 3)}
_FP8_BLOCKS = {
    16: _Tiling(16, 64, 4, 5, 256),
    64: _Tiling(64, 64, 4, 4, 190),
    2**31: _Tiling(128, 128, 8, 3, 90),
}
_MOST_ROWS_BEATING_CUBLAS = 16  # by 0.1 ms over those layers
_FP8_BY_ROW = _FP8_BLOCKS | {_MOST_ROWS_BEATING_CUBLAS: _Tiling(16, 64, 4, 5, 128)}
_FLOAT32 = _Tiling(16, 32, 4, 1, 8)  # for tests; anything larger runs out of shared memory
_MOST_SPLITS = 8


@triton.jit
def _load_x(
    x_ptr: tl.tensor, rows: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, E: tl.constexpr
) -> tl.tensor:
    """[WIDTH, rows] of x.T, with zeros for the rows that are -1.

    Every program reads x through L2, so filling a tile with repeats of a real row would cost a
    single row more than its weights do.
    """
    inputs = start + tl.arange(0, WIDTH)[:, None]
    inside = rows[None, :] >= 0
    if not E.fills_blocks:
        inside = inside & (inputs < E.num_inputs)
    return tl.load(x_ptr + rows[None, :] * E.num_inputs + inputs, mask=inside, other=0.0)


@triton.jit
def _add_fp8_block(
    total: tl.tensor,
    x_ptr: tl.tensor,
    rows: tl.tensor,
    weight: tl.tuple,
    expert: tl.tensor,
    outputs: tl.tensor,
    block: tl.tensor,
    E: tl.constexpr,
) -> tl.tensor:
    """Both operands are FP8 codes. A group's scale applies to its sum."""
    WIDTH: tl.constexpr = E.group_size if E.group_size < BLOCK else BLOCK
    row_ptrs = weight[CODES] + (expert * E.num_outputs + outputs)[:, None] * E.row_bytes
    for part in tl.static_range(BLOCK // WIDTH):
        start = block * BLOCK + part * WIDTH
        inputs = start + tl.arange(0, WIDTH)[None, :]
        w = load_inputs(row_ptrs + inputs, inputs, E)
        x = _load_x(x_ptr, rows, start, WIDTH, E)
        if w.dtype == tl.uint8:
            w, x = from_fp8(w), from_fp8(x)
        if weight[SCALES] is None:
            total = tl.dot(w, x, total)
        else:
            scales = load_by_group(weight[SCALES], expert, outputs, start // E.group_size, E)
            total += tl.dot(w, x) * scales.to(tl.float32)[:, None]
    return total


@triton.jit
def _wait_for(total: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Reading the sums makes Triton wait for the tensor cores before the loop goes round.

    Otherwise ptxas before CUDA 13.3 decodes the next weights into registers that Hopper is still
    reading the last ones from, and now and then a sum is wrong.
    """
    if E.is_on_gpu:
        total = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [total], tl.float32, is_pure=True, pack=1
        )
    return total


@triton.jit
def _multiply(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    rows: tl.tensor,
    weight: tl.tuple,
    expert: tl.tensor,
    outputs: tl.tensor,
    first_block: tl.tensor,
    NUM_BLOCKS: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    E: tl.constexpr,
) -> tl.tensor:
    """Float32 [outputs, rows], summed over some blocks of inputs. x is FP8 if it has scales."""
    DEPTH: tl.constexpr = E.depth
    total = tl.zeros((outputs.shape[0], rows.shape[0]), tl.float32)
    for step in tl.range(NUM_BLOCKS, num_stages=NUM_STAGES):
        block = first_block + step
        if x_scales_ptr is None:
            for first in tl.static_range(0, HALF, DEPTH):
                pair = load_pair(weight, expert, outputs, block, first, x_ptr.dtype.element_ty, E)
                for half in tl.static_range(2):
                    x = _load_x(x_ptr, rows, (2 * block + half) * HALF + first, DEPTH, E)
                    total = tl.dot(pair[half], x, total, input_precision="ieee")
            total = _wait_for(total, E)
        else:
            total = _add_fp8_block(total, x_ptr, rows, weight, expert, outputs, block, E)
    if x_scales_ptr is not None:
        total *= tl.load(x_scales_ptr + rows, mask=rows >= 0, other=0.0)[None, :]
    if weight[ROW_SCALES] is not None:
        total *= tl.load(weight[ROW_SCALES] + expert * E.num_outputs + outputs)[:, None]
    return total


@triton.jit(do_not_specialize=["num_rows"])
def _quantized_gemm_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight: tl.tuple,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    E: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """One program: a block of rows, a block of outputs, and one split of the inputs."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    outputs = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    split = tl.program_id(2)
    NUM_BLOCKS: tl.constexpr = E.num_blocks // NUM_SPLITS
    # Outputs past the end wrap round, so that no load of weights needs a mask.
    total = _multiply(
        x_ptr,
        x_scales_ptr,
        tl.where(rows < num_rows, rows, -1),
        weight,
        0,
        outputs % E.num_outputs,
        split * NUM_BLOCKS,
        NUM_BLOCKS,
        NUM_STAGES,
        E,
    )
    out_rows = rows.to(tl.int64) * NUM_SPLITS + split
    inside = (rows < num_rows)[None, :] & (outputs < E.num_outputs)[:, None]
    out_ptrs = out_ptr + out_rows[None, :] * E.num_outputs + outputs[:, None]
    tl.store(out_ptrs, total.to(out_ptr.dtype.element_ty), mask=inside)


@triton.jit
def _quantized_grouped_gemm_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight: tl.tuple,
    out_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    count_ptr: tl.tensor,
    E: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """One program: one block of outputs, for its share of the tiles."""
    outputs = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    NUM_BLOCKS: tl.constexpr = E.num_blocks
    for tile in range(tl.program_id(1), tl.load(count_ptr), tl.num_programs(1)):
        tile_ptr = tiles_ptr + tile * TILE_COLUMNS
        rows, in_tile = tile_rows(tile_ptr, BLOCK_ROWS)
        total = _multiply(
            x_ptr,
            x_scales_ptr,
            tl.where(in_tile, rows, -1),
            weight,
            tl.load(tile_ptr + EXPERT).to(tl.int64),
            outputs % E.num_outputs,
            0,
            NUM_BLOCKS,
            NUM_STAGES,
            E,
        )
        inside = in_tile[None, :] & (outputs < E.num_outputs)[:, None]
        out_ptrs = out_ptr + rows[None, :] * E.num_outputs + outputs[:, None]
        tl.store(out_ptrs, total.to(out_ptr.dtype.element_ty), mask=inside)


def quantized_linear(x: Activations, weight: QuantizedWeight) -> Product:
    num_rows, dtype = len(x.values), x.values.dtype
    if x.codes is not None and num_rows > _MOST_ROWS_BEATING_CUBLAS and _suits_cublas(weight):
        root = _inverse_root_of_headroom(x.codes.device)
        base = torch._scaled_mm(
            x.codes, weight.codes.T, root, root, out_dtype=dtype, use_fast_accum=True
        )
        return Product(base, row_scales=x.scales, column_scales=weight.row_scales)
    if suits_gemv(x.values, weight):
        return Product(quantized_gemv(x.values, weight))
    tilings = _list_tilings(x, weight)
    if num_rows > max(tilings):
        return Product(x.values @ dequantize(weight, dtype).T)
    return Product(_launch(x, weight, _choose(tilings, num_rows, dtype)))


def unsplit_quantized_linear(x: Activations, weight: QuantizedWeight) -> Product:
    """By one kernel for any number of rows, in which each sum runs through the inputs in order."""
    tiling = _choose(_list_tilings(x, weight), len(x.values), x.values.dtype)
    return Product(_launch(x, weight, tiling._replace(min_programs=0)))


def _launch(x: Activations, weight: QuantizedWeight, tiling: _Tiling) -> Tensor:
    num_rows = len(x.values)
    grid = triton.cdiv(num_rows, tiling.rows), triton.cdiv(weight.num_outputs, tiling.outputs)
    num_blocks, num_splits = triton.cdiv(weight.num_inputs, NIBBLE_BLOCK), 1
    while (
        grid[0] * grid[1] * num_splits < tiling.min_programs
        and num_splits < _MOST_SPLITS
        and num_blocks % (2 * num_splits) == 0
    ):
        num_splits *= 2
    out = x.values.new_empty(num_rows, num_splits, weight.num_outputs)
    pointers, encoding = describe(weight, out.dtype)
    _quantized_gemm_kernel[(*grid, num_splits)](
        x.values if x.codes is None else portable(x.codes),
        x.scales,
        pointers,
        out,
        num_rows,
        encoding,
        NUM_SPLITS=num_splits,
        NUM_STAGES=tiling.num_stages,
        BLOCK_ROWS=tiling.rows,
        BLOCK_OUTPUTS=tiling.outputs,
        num_warps=tiling.num_warps,
    )
    return out


def quantized_grouped_gemm(x: Activations, weights: QuantizedWeight, tiles: Tiles) -> Tensor:
    out = x.values.new_empty(len(x.values), weights.num_outputs)
    tiling = _choose(_list_tilings(x, weights), tiles.max_rows, out.dtype)
    tiling = _FOR_EXPERTS.get(tiling, tiling)
    pointers, encoding = describe(weights, out.dtype)
    grid = triton.cdiv(weights.num_outputs, tiling.outputs), tiles.num_programs
    _quantized_grouped_gemm_kernel[grid](
        x.values if x.codes is None else portable(x.codes),
        x.scales,
        pointers,
        out,
        tiles.table,
        tiles.count,
        encoding,
        NUM_STAGES=tiling.num_stages,
        BLOCK_ROWS=tiles.max_rows,
        BLOCK_OUTPUTS=tiling.outputs,
        num_warps=tiling.num_warps,
    )
    return out


def _list_tilings(x: Activations, weight: QuantizedWeight) -> dict[int, _Tiling]:
    if x.codes is not None:
        return _FP8_BY_ROW if weight.scales is None else _FP8_BLOCKS
    card = find_card(weight.codes.device)
    if card and card.shared_bytes < _WEIGHT_ONLY_BYTES:
        return _ON_SMALL_CARDS
    has_room = card is None or card.shared_bytes >= _TALL_BYTES
    # Each of a block's scales is fetched ahead, into the little room that is left.
    is_lean = weight.is_4_bit and weight.group_size >= NIBBLE_BLOCK // 2
    return _TALL_4_BIT if is_lean and has_room else _WEIGHT_ONLY


def _choose(tilings: dict[int, _Tiling], num_rows: int, dtype: torch.dtype) -> _Tiling:
    """The first that is for so many rows, or else the last."""
    most_rows = min((rows for rows in tilings if num_rows <= rows), default=max(tilings))
    return _FLOAT32 if dtype == torch.float32 else tilings[most_rows]


def _suits_cublas(weight: QuantizedWeight) -> bool:
    is_aligned = weight.num_inputs % 16 == 0 and weight.num_outputs % 16 == 0
    return weight.scales is None and weight.codes.is_cuda and is_aligned


@functools.cache
def _inverse_root_of_headroom(device: torch.device) -> Tensor:
    """cuBLAS is a third faster for few rows with one scale an operand than with one a row."""
    return torch.full((), FP8_HEADROOM**-0.5, device=device)
