"""A mixture of experts, on rows that are sorted by expert: its work list, GEMM and final sum."""

import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels import tiles as columns
from loramux_kernels.gpu.common import (
    END,
    EXPERT,
    FIRST_ROW,
    NUM_ROWS,
    SLOT,
    START,
    TILE_COLUMNS,
    count_splits,
    load_product,
    tile_rows,
)
from loramux_kernels.operands import Product
from loramux_kernels.tiles import Tiles

EVERYTHING = tl.constexpr(columns.EVERYTHING)
NO_EXPERT = tl.constexpr(columns.NO_EXPERT)


@triton.jit
def _grouped_gemm_kernel(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    count_ptr: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """One program: one block of outputs, for its share of the tiles."""
    outputs = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    in_outputs = outputs < NUM_OUTPUTS
    for tile in range(tl.program_id(1), tl.load(count_ptr), tl.num_programs(1)):
        tile_ptr = tiles_ptr + tile * TILE_COLUMNS
        rows, in_tile = tile_rows(tile_ptr, BLOCK_ROWS)
        weight_rows = tl.load(tile_ptr + EXPERT).to(tl.int64) * NUM_OUTPUTS + outputs
        total = tl.zeros((BLOCK_ROWS, BLOCK_OUTPUTS), tl.float32)
        for start in range(0, NUM_INPUTS, BLOCK_INPUTS):
            inputs = (start + tl.arange(0, BLOCK_INPUTS))[None, :]
            x_ptrs = x_ptr + rows[:, None] * NUM_INPUTS + inputs
            x = tl.load(x_ptrs, mask=in_tile[:, None] & (inputs < NUM_INPUTS), other=0.0)
            w_ptrs = weights_ptr + weight_rows[:, None] * NUM_INPUTS + inputs
            w = tl.load(w_ptrs, mask=in_outputs[:, None] & (inputs < NUM_INPUTS), other=0.0)
            total = tl.dot(x, tl.trans(w), total, input_precision="ieee")
        out_ptrs = out_ptr + rows[:, None] * NUM_OUTPUTS + outputs[None, :]
        out = total.to(out_ptr.dtype.element_ty)
        tl.store(out_ptrs, out, mask=in_tile[:, None] & in_outputs[None, :])


def grouped_gemm(x: Tensor, weights: Tensor, tiles: Tiles) -> Tensor:
    _, num_outputs, num_inputs = weights.shape
    out = x.new_empty(len(x), num_outputs)
    # Short tiles are bound by reading the weights, and tall ones by arithmetic.
    block_outputs, block_inputs = (64, 128) if tiles.max_rows <= 32 else (128, 64)
    _grouped_gemm_kernel[triton.cdiv(num_outputs, block_outputs), tiles.num_programs](
        x,
        weights,
        out,
        tiles.table,
        tiles.count,
        NUM_INPUTS=num_inputs,
        NUM_OUTPUTS=num_outputs,
        BLOCK_ROWS=tiles.max_rows,
        BLOCK_INPUTS=block_inputs if x.element_size() == 2 else 16,
        BLOCK_OUTPUTS=block_outputs,
        num_warps=4,
        num_stages=4,
    )
    return out


@triton.jit
def _later(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit(do_not_specialize=["num_keys"])
def _routed_tiles_kernel(
    keys_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    count_ptr: tl.tensor,
    num_keys: tl.tensor,
    NUM_SLOTS: tl.constexpr,
    DIVISOR: tl.constexpr,
    MAX_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program. The last row of each tile knows where the tile began, and writes its record."""
    num_tiles, last_run_start = 0, 0
    for start in range(0, num_keys, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        inside = rows < num_keys
        keys = tl.load(keys_ptr + rows, mask=inside, other=0)
        before = tl.load(keys_ptr + rows - 1, mask=inside & (rows > 0), other=0)
        after = tl.load(keys_ptr + rows + 1, mask=rows + 1 < num_keys, other=0)
        run_starts = tl.where(keys // DIVISOR != before // DIVISOR, rows, last_run_start)
        run_starts = tl.associative_scan(run_starts, 0, _later)
        heights = (rows - run_starts) % MAX_ROWS + 1
        ends_run = (keys // DIVISOR != after // DIVISOR) | (rows == num_keys - 1)
        ends_tile = inside & (keys != NO_EXPERT) & (ends_run | (heights == MAX_ROWS))

        tile_ptrs = tiles_ptr + (num_tiles + tl.cumsum(ends_tile.to(tl.int32)) - 1) * TILE_COLUMNS
        tl.store(tile_ptrs + FIRST_ROW, rows + 1 - heights, mask=ends_tile)
        tl.store(tile_ptrs + NUM_ROWS, heights, mask=ends_tile)
        tl.store(tile_ptrs + SLOT, keys % NUM_SLOTS, mask=ends_tile)
        tl.store(tile_ptrs + EXPERT, keys // NUM_SLOTS, mask=ends_tile)
        tl.store(tile_ptrs + START, 0, mask=ends_tile)
        tl.store(tile_ptrs + END, EVERYTHING, mask=ends_tile)
        num_tiles += tl.sum(ends_tile.to(tl.int32))
        last_run_start = tl.max(run_starts)
    tl.store(count_ptr, num_tiles)


def routed_tiles(
    keys: Tensor, num_slots: int, by_slot: bool, max_rows: int, num_programs: int
) -> Tiles:
    table, count = keys.new_empty(len(keys), columns.TILE_COLUMNS), keys.new_empty(1)
    _routed_tiles_kernel[(1,)](
        keys,
        table,
        count,
        len(keys),
        NUM_SLOTS=num_slots,
        DIVISOR=1 if by_slot else num_slots,
        MAX_ROWS=max_rows,
        BLOCK=1024,
        num_warps=8,
    )
    return Tiles(table, count, max_rows, min(num_programs, len(keys)))


@triton.jit
def _combine_experts_kernel(
    outputs: tl.tuple,
    places_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    out_ptr: tl.tensor,
    NUM_CHOSEN: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(NUM_CHOSEN):
        row = tl.load(places_ptr + token * NUM_CHOSEN + choice)
        share = tl.load(shares_ptr + token * NUM_CHOSEN + choice).to(tl.float32)
        total += share * load_product(outputs, row, columns, columns < WIDTH, WIDTH, NUM_SPLITS)
    out = total.to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + token * WIDTH + columns, out, mask=columns < WIDTH)


def combine_experts(outputs: Product, places: Tensor, shares: Tensor) -> Tensor:
    (num_tokens, num_chosen), width, block = places.shape, outputs.base.shape[-1], 1024
    out = outputs.base.new_empty(num_tokens, width)
    _combine_experts_kernel[num_tokens, triton.cdiv(width, block)](
        tuple(outputs), places, shares, out, num_chosen, count_splits(outputs), width, block
    )
    return out
