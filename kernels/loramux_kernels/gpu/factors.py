"""How the SGMV kernels find a tile's LoRA factors in the pool, and multiply by B."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels import tiles as columns
from loramux_kernels.gpu.common import EXPERT, SLOT, tile_rows
from loramux_kernels.paging import PagedAdapters

RANK_BLOCK = tl.constexpr(columns.RANK_BLOCK)
RANK = tl.constexpr(0)  # its place in what `find_factor` returns


class Expansion(NamedTuple):
    """The shapes of an expand's operands, as one constant."""

    num_splits: int
    num_slices: int
    num_entries: int
    line: int
    lines_per_page: int
    group_lines: int

    @classmethod
    def of(cls, a_output: Tensor, adapters: PagedAdapters) -> "Expansion":
        num_splits, _, num_slices, _ = a_output.shape
        paging = adapters.descriptors.shape[1], adapters.line_width, adapters.lines_per_page
        group_lines = min(columns.EXPAND_LINES, adapters.lines_per_page)
        return cls(num_splits, num_slices, *paging, group_lines)


@triton.jit
def open_entry(
    tile_ptr: tl.tensor,
    descriptors_ptr: tl.tensor,
    page_tables_ptr: tl.tensor,
    entry: tl.tensor,
    NUM_SLICES: tl.constexpr,
    NUM_ENTRIES: tl.constexpr,
    table_stride: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The page table of the tile's adapter, and the entry's first line and rank."""
    slot = tl.load(tile_ptr + SLOT).to(tl.int64)
    entry += 2 * NUM_SLICES * tl.load(tile_ptr + EXPERT)
    descriptor_ptr = descriptors_ptr + 2 * (slot * NUM_ENTRIES + entry)
    table_ptr = page_tables_ptr + slot * table_stride
    return table_ptr, tl.load(descriptor_ptr), tl.load(descriptor_ptr + 1)


@triton.jit
def _locate(
    table_ptr: tl.tensor, lines: tl.tensor, mask: tl.tensor, LINES_PER_PAGE: tl.constexpr
) -> tl.tensor:
    """Where `lines` of an adapter lie among the lines of the pool."""
    pages = tl.load(table_ptr + lines // LINES_PER_PAGE, mask=mask, other=0)
    return pages.to(tl.int64) * LINES_PER_PAGE + lines % LINES_PER_PAGE


@triton.jit
def locate_runs(
    table_ptr: tl.tensor,
    starts: tl.tensor,
    num_lines: tl.tensor,
    mask: tl.tensor,
    LINES_PER_PAGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Line i of each run lies at `where(i < left_in_page, heads, tails) + i`.

    A run is no longer than a page, so its two ends name every page that it touches, and a loop
    over its lines has no load that waits for another.
    """
    heads = _locate(table_ptr, starts, mask, LINES_PER_PAGE)
    tails = _locate(table_ptr, starts + num_lines - 1, mask, LINES_PER_PAGE) - (num_lines - 1)
    return heads, tails, LINES_PER_PAGE - starts % LINES_PER_PAGE


@triton.jit
def find_factor(
    tile_ptr: tl.tensor,
    tables: tl.tuple,
    a_output: tl.tuple,
    slice_index: tl.tensor,
    group_start: tl.tensor,
    E: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile's B for one slice, from line `group_start` of each rank on, and its A @ x."""
    descriptors_ptr, page_tables_ptr, table_stride, entry = tables
    a_output_ptr, num_rows, max_lora_rank = a_output
    entry += 2 * slice_index + 1
    table_ptr, first_line, lora_rank = open_entry(
        tile_ptr, descriptors_ptr, page_tables_ptr, entry, E.num_slices, E.num_entries, table_stride
    )
    rows, in_tile = tile_rows(tile_ptr, BLOCK_ROWS)
    row_ptrs = a_output_ptr + (rows * E.num_slices + slice_index) * max_lora_rank
    split_stride = num_rows.to(tl.int64) * E.num_slices * max_lora_rank
    return lora_rank, table_ptr, first_line + group_start, (row_ptrs, in_tile, split_stride)


@triton.jit
def _sum_splits(
    sums: tl.tuple, ranks: tl.tensor, in_rank: tl.tensor, NUM_SPLITS: tl.constexpr
) -> tl.tensor:
    """One block of A @ x. `sums` is each row's pointer, which rows exist, and a split's stride."""
    row_ptrs, in_tile, split_stride = sums
    ptrs = row_ptrs[:, None] + ranks[None, :]
    a_output = tl.load(ptrs, mask=in_tile[:, None], other=0.0)
    for split in tl.static_range(1, NUM_SPLITS):
        a_output += tl.load(ptrs + split * split_stride, mask=in_tile[:, None], other=0.0)
    # Masked after the load, because a mask across a row would stop it being vectorised.
    return tl.where(in_rank[None, :], a_output, 0.0)


@triton.jit
def hold_low_rank(
    pool_ptr: tl.tensor,
    factor: tl.tuple,
    lines_per_row: tl.tensor,
    group_lines: tl.tensor,
    E: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For the usual case, in which one block of A @ x stays in registers as B's lines go past."""
    lora_rank, table_ptr, first_line, sums = factor
    ranks = tl.arange(0, RANK_BLOCK)
    in_rank = ranks < lora_rank
    heads, tails, left_in_page = locate_runs(
        table_ptr, first_line + ranks * lines_per_row, group_lines, in_rank, E.lines_per_page
    )
    a_output = _sum_splits(sums, ranks, in_rank, E.num_splits).to(pool_ptr.dtype.element_ty)
    return a_output, in_rank, heads, tails, left_in_page


@triton.jit
def expand_held(
    pool_ptr: tl.tensor, held: tl.tuple, step: tl.tensor, across: tl.tensor, E: tl.constexpr
) -> tl.tensor:
    """B @ A @ x in float32, for the columns `across` of line `step` in the group."""
    a_output, in_rank, heads, tails, left_in_page = held
    lines = tl.where(step < left_in_page, heads, tails) + step
    b = tl.load(pool_ptr + lines[:, None] * E.line + across, mask=in_rank[:, None], other=0.0)
    return tl.dot(a_output, b, input_precision="ieee")


@triton.jit
def expand_any_rank(
    pool_ptr: tl.tensor,
    factor: tl.tuple,
    lines_per_row: tl.tensor,
    step: tl.tensor,
    across: tl.tensor,
    E: tl.constexpr,
) -> tl.tensor:
    """The same, a block of ranks at a time."""
    lora_rank, table_ptr, first_line, sums = factor
    total = tl.zeros((sums[0].shape[0], across.shape[1]), tl.float32)
    for first_rank in range(0, lora_rank, RANK_BLOCK):
        ranks = first_rank + tl.arange(0, RANK_BLOCK)
        in_rank = ranks < lora_rank
        lines = first_line + ranks * lines_per_row + step
        lines = _locate(table_ptr, lines, in_rank, E.lines_per_page)
        b = tl.load(pool_ptr + lines[:, None] * E.line + across, mask=in_rank[:, None], other=0.0)
        a_output = _sum_splits(sums, ranks, in_rank, E.num_splits)
        total = tl.dot(a_output.to(b.dtype), b, total, input_precision="ieee")
    return total
