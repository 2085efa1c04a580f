"""SGMV, the segmented LoRA products of Punica and S-LoRA, on paged weights.

*Shrink* multiplies each row by its adapter's A, and *expand* multiplies the result by its B. Rows
are ordered by adapter, so both walk a list of tiles: runs of rows that share one. Each adapter's
rank comes from its descriptor, so the cost follows the batch's adapters at their true ranks.

    A, or B transposed            the adapter's buffer         the pool
    rank 0  [line|line|line]      [0 1 2 3][4 5 6 7][8 ...     its pages, in any order,
    rank 1  [line|line|line]  ->   page 0   page 1         ->  among those of KV

A rank-16 shrink has too few outputs to fill a GPU, so it is split-K: each program sums a few lines
of the input, and the expand adds the splits as it reads them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels.gpu.common import END, START, TILE_COLUMNS, tile_rows
from loramux_kernels.gpu.factors import (
    RANK,
    RANK_BLOCK,
    Expansion,
    expand_any_rank,
    expand_held,
    find_factor,
    hold_low_rank,
    locate_runs,
    open_entry,
)
from loramux_kernels.paging import PagedAdapters
from loramux_kernels.tiles import LoraTiles


class _Tuning(NamedTuple):
    lines_per_split: int
    shrink_stages: int
    expand_stages: int


def _choose_tuning(num_rows: int, dtype: torch.dtype) -> _Tuning:
    """Measured on an H100, in an 8B Llama's steps with rank-16 adapters."""
    if dtype == torch.float32:
        return _Tuning(8, 2, 2)  # or shared memory runs out
    if num_rows <= 2:
        return _Tuning(2, 3, 3)  # only latency counts, and short splits save 0.1 ms
    if num_rows <= 64:
        return _Tuning(8, 5, 4)  # splits of 8 lines beat splits of 4 by 0.1 ms
    return _Tuning(8, 4, 3)  # leaves the base product more room: 0.5% of the throughput


def lora_tile_rows(num_rows: int) -> int:
    # Taller tiles save 2 ms of a 2,048-token prefill, and cost a decode step of 256 tokens 0.4 ms.
    return 16 if num_rows <= 1024 else 32


@triton.jit(do_not_specialize=["entry", "num_rows", "table_stride"])
def _sgmv_shrink_kernel(
    x_ptr: tl.tensor,
    a_output_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    page_tables_ptr: tl.tensor,
    descriptors_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    count_ptr: tl.tensor,
    entry: tl.tensor,
    num_rows: tl.tensor,
    table_stride: tl.tensor,
    max_lora_rank: tl.tensor,
    WIDTH: tl.constexpr,
    NUM_SLICES: tl.constexpr,
    NUM_ENTRIES: tl.constexpr,
    LINE: tl.constexpr,
    LINES_PER_PAGE: tl.constexpr,
    LINES_PER_SPLIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """One program: one split of the input's width, for one slice, for its share of the tiles."""
    split, slice_index = tl.program_id(0), tl.program_id(1)
    LINES_PER_ROW: tl.constexpr = (WIDTH + LINE - 1) // LINE
    split_start = split * LINES_PER_SPLIT
    split_lines = tl.minimum(LINES_PER_SPLIT, LINES_PER_ROW - split_start)
    across = tl.arange(0, LINE)

    for tile in range(tl.program_id(2), tl.load(count_ptr), tl.num_programs(2)):
        tile_ptr = tiles_ptr + tile * TILE_COLUMNS
        rows, in_tile = tile_rows(tile_ptr, BLOCK_ROWS)
        table_ptr, first_line, lora_rank = open_entry(
            tile_ptr,
            descriptors_ptr,
            page_tables_ptr,
            entry + 2 * slice_index,
            NUM_SLICES,
            NUM_ENTRIES,
            table_stride,
        )
        end_rank = tl.minimum(lora_rank, tl.load(tile_ptr + END))
        for first_rank in range(tl.load(tile_ptr + START), end_rank, RANK_BLOCK):
            ranks = first_rank + tl.arange(0, RANK_BLOCK)
            in_rank = ranks < lora_rank
            starts = first_line + ranks * LINES_PER_ROW + split_start
            heads, tails, left_in_page = locate_runs(
                table_ptr, starts, split_lines, in_rank, LINES_PER_PAGE
            )
            total = tl.zeros((BLOCK_ROWS, RANK_BLOCK), tl.float32)
            for step in range(split_lines):
                lines = tl.where(step < left_in_page, heads, tails) + step
                a_ptrs = pool_ptr + lines[:, None] * LINE + across[None, :]
                a = tl.load(a_ptrs, mask=in_rank[:, None], other=0.0)
                inputs = (split_start + step) * LINE + across
                x_mask = in_tile[:, None] & (inputs < WIDTH)[None, :]
                x = tl.load(x_ptr + rows[:, None] * WIDTH + inputs[None, :], mask=x_mask, other=0.0)
                total = tl.dot(x, tl.trans(a), total, input_precision="ieee")

            a_output_rows = (split * num_rows + rows) * NUM_SLICES + slice_index
            a_output_ptrs = a_output_ptr + a_output_rows[:, None] * max_lora_rank + ranks[None, :]
            tl.store(a_output_ptrs, total, mask=in_tile[:, None])


def lora_shrink(
    x: Tensor,
    adapters: PagedAdapters,
    tiles: LoraTiles,
    entry: int,
    num_slices: int,
    lines_per_split: int | None = None,
) -> Tensor:
    num_rows, width = x.shape
    lines_per_row = adapters.lines_per_row(width)
    tuning = _choose_tuning(num_rows, x.dtype)
    lines_per_split = min(
        lines_per_split or tuning.lines_per_split, lines_per_row, adapters.lines_per_page
    )
    num_splits = triton.cdiv(lines_per_row, lines_per_split)
    a_output = x.new_empty(
        num_splits, num_rows, num_slices, tiles.max_lora_rank, dtype=torch.float32
    )
    _sgmv_shrink_kernel[num_splits, num_slices, tiles.shrink.num_programs](
        x,
        a_output,
        adapters.lines,
        adapters.page_tables,
        adapters.descriptors,
        tiles.shrink.table,
        tiles.shrink.count,
        entry,
        num_rows,
        adapters.page_tables.stride(0),
        tiles.max_lora_rank,
        WIDTH=width,
        NUM_SLICES=num_slices,
        NUM_ENTRIES=adapters.descriptors.shape[1],
        LINE=adapters.line_width,
        LINES_PER_PAGE=adapters.lines_per_page,
        LINES_PER_SPLIT=lines_per_split,
        BLOCK_ROWS=tiles.shrink.max_rows,
        num_stages=tuning.shrink_stages,
    )
    return a_output


@triton.jit(do_not_specialize=["entry", "num_rows", "table_stride"])
def _sgmv_expand_kernel(
    a_output_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    page_tables_ptr: tl.tensor,
    descriptors_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    count_ptr: tl.tensor,
    entry: tl.tensor,
    num_rows: tl.tensor,
    table_stride: tl.tensor,
    max_lora_rank: tl.tensor,
    WIDTH_0: tl.constexpr,
    WIDTH_1: tl.constexpr,
    WIDTH_2: tl.constexpr,
    E: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """One program: one group of one slice's lines, for its share of the tiles."""
    GROUP: tl.constexpr = E.group_lines * E.line
    GROUPS_0: tl.constexpr = (WIDTH_0 + GROUP - 1) // GROUP
    GROUPS_1: tl.constexpr = (WIDTH_1 + GROUP - 1) // GROUP
    past_0 = (tl.program_id(0) >= GROUPS_0).to(tl.int32)
    past_1 = (tl.program_id(0) >= GROUPS_0 + GROUPS_1).to(tl.int32)
    slice_index = past_0 + past_1
    width = WIDTH_0 + past_0 * (WIDTH_1 - WIDTH_0) + past_1 * (WIDTH_2 - WIDTH_1)
    lines_per_row = tl.cdiv(width, E.line)
    group_start = (tl.program_id(0) - past_0 * GROUPS_0 - past_1 * GROUPS_1) * E.group_lines
    group_lines = tl.minimum(E.group_lines, lines_per_row - group_start)
    across = tl.arange(0, E.line)[None, :]
    tables = descriptors_ptr, page_tables_ptr, table_stride, entry
    a_output = a_output_ptr, num_rows, max_lora_rank
    dtype = delta_ptr.dtype.element_ty

    for tile in range(tl.program_id(1), tl.load(count_ptr), tl.num_programs(1)):
        tile_ptr = tiles_ptr + tile * TILE_COLUMNS
        rows, in_tile = tile_rows(tile_ptr, BLOCK_ROWS)
        factor = find_factor(tile_ptr, tables, a_output, slice_index, group_start, E, BLOCK_ROWS)
        first_step, end_step = tl.load(tile_ptr + START), tl.load(tile_ptr + END)
        end_step = tl.minimum(end_step, group_lines)
        out_ptrs = delta_ptr + rows[:, None] * (WIDTH_0 + WIDTH_1 + WIDTH_2)
        out_ptrs += past_0 * WIDTH_0 + past_1 * WIDTH_1

        if factor[RANK] <= RANK_BLOCK:
            held = hold_low_rank(pool_ptr, factor, lines_per_row, group_lines, E)
            for step in range(first_step, end_step):
                delta = expand_held(pool_ptr, held, step, across, E).to(dtype)
                outputs = (group_start + step) * E.line + across
                tl.store(out_ptrs + outputs, delta, mask=in_tile[:, None] & (outputs < width))
        else:
            for step in range(first_step, end_step):
                delta = expand_any_rank(pool_ptr, factor, lines_per_row, step, across, E).to(dtype)
                outputs = (group_start + step) * E.line + across
                tl.store(out_ptrs + outputs, delta, mask=in_tile[:, None] & (outputs < width))


def lora_expand(
    a_output: Tensor, adapters: PagedAdapters, tiles: LoraTiles, entry: int, widths: tuple[int, ...]
) -> Tensor:
    (_, num_rows, _, max_lora_rank), shapes = a_output.shape, Expansion.of(a_output, adapters)
    delta = adapters.lines.new_empty(num_rows, sum(widths))
    num_groups = sum(triton.cdiv(width, shapes.group_lines * shapes.line) for width in widths)
    _sgmv_expand_kernel[num_groups, tiles.expand.num_programs](
        a_output,
        delta,
        adapters.lines,
        adapters.page_tables,
        adapters.descriptors,
        tiles.expand.table,
        tiles.expand.count,
        entry,
        num_rows,
        adapters.page_tables.stride(0),
        max_lora_rank,
        *(*widths, 0, 0)[:3],
        shapes,
        BLOCK_ROWS=tiles.expand.max_rows,
        num_stages=_choose_tuning(num_rows, delta.dtype).expand_stages,
    )
    return delta
