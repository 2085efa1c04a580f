"""Pieces that several kernels share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from loramux_kernels import operands, tiles
from loramux_kernels.interface import AttentionTiles, SequenceTiles
from loramux_kernels.operands import Product
from loramux_kernels.paging import PagedState

# A kernel can read a global only if it is a constexpr.
TILE_COLUMNS = tl.constexpr(tiles.TILE_COLUMNS)
FIRST_ROW = tl.constexpr(tiles.FIRST_ROW)
NUM_ROWS = tl.constexpr(tiles.NUM_ROWS)
EXPERT = tl.constexpr(tiles.EXPERT)
SLOT = tl.constexpr(tiles.SLOT)
BATCH_SLOT = tl.constexpr(tiles.BATCH_SLOT)
FIRST_POSITION = tl.constexpr(tiles.FIRST_POSITION)
START = tl.constexpr(tiles.START)
END = tl.constexpr(tiles.END)
FP8_HEADROOM = tl.constexpr(operands.FP8_HEADROOM)

# A kernel takes a `Product` as one tuple, which these index.
BASE, DELTA, BIAS, ROW_SCALES, COLUMN_SCALES, BIAS_ROWS = map(tl.constexpr, range(6))


@contextmanager
def prefilling_beside(
    work: AttentionTiles | SequenceTiles, launch: Callable[[tiles.Tiles], None]
) -> Iterator[None]:
    """Launch the prefills, if there are any, on their own stream, and wait for them at the end."""
    beside = work.prefill_stream if work.prefill else None
    if beside:
        beside.wait_stream(torch.cuda.current_stream())
    if work.prefill:
        with torch.cuda.stream(beside):
            launch(work.prefill)
    yield
    if beside:
        torch.cuda.current_stream().wait_stream(beside)


@triton.jit
def tile_rows(tile_ptr: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A block of row numbers that starts at the tile's first, and which of them are the tile's."""
    offsets = tl.arange(0, BLOCK_ROWS)
    rows = tl.load(tile_ptr + FIRST_ROW).to(tl.int64) + offsets
    return rows, offsets < tl.load(tile_ptr + NUM_ROWS)


class StatePaging(NamedTuple):
    """The shape of a `PagedState`, as one constant."""

    page_stride: int
    lines_per_page: int
    line_width: int

    @classmethod
    def of(cls, state: PagedState) -> "StatePaging":
        return cls(state.pages.stride(0), *state.pages.shape[1:])


@triton.jit
def locate_state_line(table_ptr: tl.tensor, line: tl.tensor, PAGING: tl.constexpr) -> tl.tensor:
    """Where in the pool a line of one sequence's state begins."""
    page = tl.load(table_ptr + line // PAGING.lines_per_page).to(tl.int64)
    return page * PAGING.page_stride + line % PAGING.lines_per_page * PAGING.line_width


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


def count_splits(product: Product) -> int:
    return product.base.shape[1] if product.base.dim() == 3 else 1


@triton.jit
def load_product(
    product: tl.tuple,
    row: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
) -> tl.tensor:
    """Some columns of one row of a `Product`, finished, in float32. Masked ones are 0."""
    base_ptrs = product[BASE] + row * NUM_SPLITS * WIDTH + columns
    x = tl.load(base_ptrs, mask=mask, other=0.0).to(tl.float32)
    for split in tl.static_range(1, NUM_SPLITS):
        x += tl.load(base_ptrs + split * WIDTH, mask=mask, other=0.0).to(tl.float32)
    if product[ROW_SCALES] is not None:
        x *= FP8_HEADROOM * tl.load(product[ROW_SCALES] + row)
        x *= tl.load(product[COLUMN_SCALES] + columns, mask=mask, other=0.0)
    if product[BIAS] is not None:
        bias_ptr = product[BIAS]
        if product[BIAS_ROWS] is not None:
            bias_ptr += tl.load(product[BIAS_ROWS] + row) * WIDTH
        x += tl.load(bias_ptr + columns, mask=mask, other=0.0).to(tl.float32)
    if product[DELTA] is not None:
        x += tl.load(product[DELTA] + row * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    return x
