"""A short convolution along each sequence, whose last few inputs carry over from step to step.

A long chunk's blocks of rows are dealt out among several programs. Only the first block reads the
old state, so its program can also write the new one, and no second launch is needed.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels.gpu.common import (
    BATCH_SLOT,
    FIRST_POSITION,
    FIRST_ROW,
    NUM_ROWS,
    TILE_COLUMNS,
    StatePaging,
    count_splits,
    load_product,
    locate_state_line,
)
from loramux_kernels.interface import SequenceTiles
from loramux_kernels.operands import Product
from loramux_kernels.paging import PagedState
from loramux_kernels.tiles import Tiles

_PREFILL_ROWS, _PREFILL_CHANNELS, _PROGRAMS_PER_CHUNK = 16, 128, 8
_DECODE_CHANNELS = 1024


@triton.jit
def _load_third(
    x: tl.tuple,
    tile_ptr: tl.tensor,
    offsets: tl.tensor,
    channels: tl.tensor,
    THIRD: tl.constexpr,
    CHANNELS: tl.constexpr,
    IS_GATED: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
) -> tl.tensor:
    """The rows at `offsets` in the chunk, and zeros for those outside it."""
    in_chunk = (offsets >= 0) & (offsets < tl.load(tile_ptr + NUM_ROWS))
    rows = tl.load(tile_ptr + FIRST_ROW).to(tl.int64) + tl.where(in_chunk, offsets, 0)
    columns, inside = tl.broadcast(THIRD * CHANNELS + channels, in_chunk)
    WIDTH: tl.constexpr = 3 * CHANNELS if IS_GATED else CHANNELS
    return tl.where(inside, load_product(x, rows, columns, inside, WIDTH, NUM_SPLITS), 0.0)


@triton.jit
def _load_inputs(
    x: tl.tuple,
    tile_ptr: tl.tensor,
    offsets: tl.tensor,
    channels: tl.tensor,
    CHANNELS: tl.constexpr,
    IS_GATED: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
) -> tl.tensor:
    inputs = _load_third(x, tile_ptr, offsets, channels, 0, CHANNELS, IS_GATED, NUM_SPLITS)
    if IS_GATED:
        inputs *= _load_third(x, tile_ptr, offsets, channels, 2, CHANNELS, IS_GATED, NUM_SPLITS)
    return inputs


@triton.jit
def _locate(
    state: tl.tuple, slot: tl.tensor, CHANNELS: tl.constexpr, PAGING: tl.constexpr
) -> tl.tensor:
    """A block of channels of one kept input. No block straddles two lines."""
    pool_ptr, table_ptr, first_line, first_channel = state
    place = slot * CHANNELS + first_channel
    line_start = locate_state_line(table_ptr, first_line + place // PAGING.line_width, PAGING)
    return pool_ptr + line_start + place % PAGING.line_width


@triton.jit(do_not_specialize=["table_stride", "first_line"])
def _causal_conv_kernel(
    x: tl.tuple,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    state_ptr: tl.tensor,
    page_tables_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    count_ptr: tl.tensor,
    table_stride: tl.tensor,
    first_line: tl.tensor,
    PAGING: tl.constexpr,
    KEPT: tl.constexpr,
    CHANNELS: tl.constexpr,
    IS_GATED: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """One program: a block of channels, in its share of the rows of its share of the tiles."""
    first_channel, across = tl.program_id(0) * BLOCK_CHANNELS, tl.arange(0, BLOCK_CHANNELS)[None, :]
    channels = first_channel + across
    for tile in range(tl.program_id(2), tl.load(count_ptr), tl.num_programs(2)):
        tile_ptr = tiles_ptr + tile * TILE_COLUMNS
        num_rows, first_position = tl.load(tile_ptr + NUM_ROWS), tl.load(tile_ptr + FIRST_POSITION)
        table_ptr = page_tables_ptr + tl.load(tile_ptr + BATCH_SLOT).to(tl.int64) * table_stride
        state = state_ptr, table_ptr, first_line, first_channel
        for start in range(
            tl.program_id(1) * BLOCK_ROWS, num_rows, tl.num_programs(1) * BLOCK_ROWS
        ):
            offsets = (start + tl.arange(0, BLOCK_ROWS))[:, None]
            total = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
            # Each row adds its taps from the oldest on, so its bits are the same in any chunk.
            if start == 0:  # slot i of the state has the input at offset i - KEPT
                for slot in tl.static_range(KEPT):
                    old_ptrs = _locate(state, slot, CHANNELS, PAGING) + across
                    old = tl.where(first_position + slot >= KEPT, tl.load(old_ptrs), 0.0)
                    for offset in tl.static_range(min(slot + 1, BLOCK_ROWS)):
                        weight = tl.load(weight_ptr + (slot - offset) * CHANNELS + channels)
                        total = tl.fma(tl.where(offsets == offset, old, 0.0), weight, total)
            for tap in tl.static_range(KEPT + 1):
                sources = offsets + (tap - KEPT)
                inputs = _load_inputs(
                    x, tile_ptr, sources, channels, CHANNELS, IS_GATED, NUM_SPLITS
                )
                total = tl.fma(inputs, tl.load(weight_ptr + tap * CHANNELS + channels), total)

            if start == 0:  # the last KEPT of the old inputs and the chunk's are the new state
                for slot in tl.static_range(KEPT):
                    source = slot + num_rows - KEPT
                    if source < 0:
                        new = tl.load(_locate(state, source + KEPT, CHANNELS, PAGING) + across)
                    else:
                        new = _load_inputs(
                            x,
                            tile_ptr,
                            tl.full((1, 1), source, tl.int32),
                            channels,
                            CHANNELS,
                            IS_GATED,
                            NUM_SPLITS,
                        )
                    tl.debug_barrier()  # every thread has read what this overwrites
                    tl.store(_locate(state, slot, CHANNELS, PAGING) + across, new)

            if IS_GATED:
                total *= _load_third(x, tile_ptr, offsets, channels, 1, CHANNELS, True, NUM_SPLITS)
            else:
                total *= tl.sigmoid(total)
            rows = tl.load(tile_ptr + FIRST_ROW).to(tl.int64) + offsets
            out = total.to(out_ptr.dtype.element_ty)
            tl.store(out_ptr + rows * CHANNELS + channels, out, mask=offsets < num_rows)


def causal_conv(
    x: Product, weight: Tensor, is_gated: bool, state: PagedState, tiles: SequenceTiles
) -> Tensor:
    num_kept, num_channels = len(weight) - 1, weight.shape[1]
    out, paging = x.base.new_empty(len(x.base), num_channels), StatePaging.of(state)

    def launch(work: Tiles, block_rows: int, most_channels: int, per_chunk: int) -> None:
        block_channels = math.gcd(num_channels, paging.line_width, most_channels)
        _causal_conv_kernel[num_channels // block_channels, per_chunk, work.num_programs](
            tuple(x),
            weight,
            out,
            state.pages,
            state.page_tables,
            work.table,
            work.count,
            state.page_tables.stride(0),
            state.first_line,
            PAGING=paging,
            KEPT=num_kept,
            CHANNELS=num_channels,
            IS_GATED=is_gated,
            NUM_SPLITS=count_splits(x),
            BLOCK_ROWS=block_rows,
            BLOCK_CHANNELS=block_channels,
            num_stages=1,
        )

    if tiles.prefill:
        block_rows = max(_PREFILL_ROWS, triton.next_power_of_2(num_kept))
        launch(tiles.prefill, block_rows, _PREFILL_CHANNELS, _PROGRAMS_PER_CHUNK)
    launch(tiles.decode, 1, _DECODE_CHANNELS, 1)
    return out
