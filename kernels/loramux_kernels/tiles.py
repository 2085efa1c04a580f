"""Work lists. A kernel reads its list from the device, so one CUDA graph serves any batch.

A list is an int32 array with one row for each tile. Its first two columns name a run of
consecutive rows of the batch; the others say what to do with them.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]

TILE_COLUMNS = 9
FIRST_ROW, NUM_ROWS = 0, 1
# In LoRA and expert tiles. A shrink tile covers the ranks from START up to END. An expand tile
# covers the lines from START up to END in each group of EXPAND_LINES lines of the output.
SLOT, EXPERT, START, END = 2, 3, 4, 5
# In attention tiles. The NUM_SPLITS tiles from FIRST_SPLIT on have the same rows and other keys.
# If ONLY_ROW is not 0, the keys belong to that one of the rows, counted from 1.
BATCH_SLOT, FIRST_POSITION, FIRST_KEY, END_KEY, FIRST_SPLIT, NUM_SPLITS, ONLY_ROW = range(2, 9)

RANK_BLOCK = 16
"""Ranks in one matrix product: the least that tensor cores take."""
EXPAND_LINES = 4
"""Lines that one expand program streams: four hide the latency of finding them."""
EVERYTHING = 2**30
"""An END that covers every rank and every line."""
SGMV_TUNING_ROWS = (128, 16, 1)
"""A batch size for each tuning of the LoRA kernels, to compile them all with."""
NO_EXPERT = 2**31 - 1
"""The routing key of a padding row. It sorts last."""

# About two for each of an H100's 132 multiprocessors. With 512, merging the splits of one sequence
# of 16,000 tokens added 0.7 ms to an 8B Llama's step.
BUSY_PROGRAMS = 256


@dataclass(frozen=True)
class Tiles:
    """A work list on the device."""

    table: Tensor
    """[capacity, TILE_COLUMNS] int32"""
    count: Tensor
    """[1] int32: how many rows of `table` hold tiles."""
    max_rows: int
    """No tile has more rows."""
    num_programs: int
    """The size of the persistent grid: program i takes tiles i, i + num_programs and so on."""
    memo: dict[str, Any] = field(default_factory=dict, compare=False)
    """What a reference has worked out from this list, for the next layer's call."""

    @classmethod
    def of(cls, table: Ints, max_rows: int, device: torch.device) -> "Tiles":
        """Copy a list to the device, waiting for the copy."""
        count = torch.tensor([len(table)], dtype=torch.int32, device=device)
        return cls(torch.from_numpy(table).to(device), count, max_rows, max(len(table), 1))

    def used(self) -> Tensor:
        """The tiles as int64 [count, TILE_COLUMNS]. This waits for the device."""
        return self.table[: int(self.count)].long()


@dataclass(frozen=True)
class LoraTiles:
    """The LoRA work of one batch whose rows are ordered by adapter."""

    shrink: Tiles
    expand: Tiles
    """Covers every row, with or without an adapter."""
    max_lora_rank: int
    """A multiple of RANK_BLOCK that no adapter in the batch exceeds."""


def pieces(lengths: Ints, piece_length: int) -> tuple[Ints, Ints]:
    """Cut each length into pieces; return each piece's owner and its offset in that owner."""
    counts = -(-lengths // piece_length)
    owners = np.repeat(np.arange(len(lengths), dtype=np.int32), counts)
    first_pieces = np.cumsum(counts) - counts
    offsets = (np.arange(len(owners)) - first_pieces[owners]) * piece_length
    return owners, offsets.astype(np.int32)


def row_tiles(first_rows: Ints, num_rows: Ints, max_rows: int) -> tuple[Ints, Ints, Ints]:
    """Cut runs of rows into tiles; return those, with each one's run and its offset there."""
    owners, offsets = pieces(num_rows, max_rows)
    table = np.zeros((len(owners), TILE_COLUMNS), np.int32)
    table[:, FIRST_ROW] = first_rows[owners] + offsets
    table[:, NUM_ROWS] = np.minimum(num_rows[owners] - offsets, max_rows)
    return table, owners, offsets


def lora_tiles(row_slots: Ints, slot_ranks: Ints, max_rows: int) -> tuple[Ints, Ints]:
    """Return the shrink and expand lists for rows that use the adapters in `row_slots`.

    `slot_ranks` holds each slot's largest rank. So that a large adapter spreads over the GPU, its
    shrink is cut by rank and its expand by line, and its tiles, which run longest, start first.
    """
    first_rows = np.flatnonzero(np.diff(row_slots, prepend=-1)).astype(np.int32)
    num_rows = np.diff(first_rows, append=len(row_slots))
    table, owners, _ = row_tiles(first_rows, num_rows, max_rows)
    table[:, SLOT] = row_slots[first_rows[owners]]
    table = table[np.argsort(-slot_ranks[table[:, SLOT]], kind="stable")]
    lora_ranks = slot_ranks[table[:, SLOT]]

    owners, first_ranks = pieces(lora_ranks, RANK_BLOCK)
    shrink = table[owners]
    shrink[:, START], shrink[:, END] = first_ranks, first_ranks + RANK_BLOCK

    is_large = lora_ranks > 2 * RANK_BLOCK
    owners, first_lines = pieces(np.where(is_large, EXPAND_LINES, 1), 1)
    expand = table[owners]
    expand[:, START] = first_lines
    expand[:, END] = np.where(is_large[owners], first_lines + 1, EXPAND_LINES)
    return shrink, expand


def matrix_tiles(row_slots: Ints, row_matrices: Ints, height: int, max_rows: int) -> Ints:
    """Return a shrink list for whole paged matrices of `height` rows, numbered as experts are."""
    changes = np.diff(row_slots, prepend=-1) | np.diff(row_matrices, prepend=-1)
    first_rows = np.flatnonzero(changes).astype(np.int32)
    table, owners, _ = row_tiles(first_rows, np.diff(first_rows, append=len(row_slots)), max_rows)
    table[:, SLOT], table[:, EXPERT] = (
        row_slots[first_rows[owners]],
        row_matrices[first_rows[owners]],
    )
    step = -(-height // (BUSY_PROGRAMS * RANK_BLOCK)) * RANK_BLOCK
    owners, starts = pieces(np.full(len(table), height), step)
    table = table[owners]
    table[:, START], table[:, END] = starts, starts + step
    return table


def sequence_tiles(
    first_rows: Ints, num_rows: Ints, batch_slots: Ints, first_positions: Ints
) -> Ints:
    """Return a recurrent layer's list, in which no chunk is cut."""
    table = np.zeros((len(first_rows), TILE_COLUMNS), np.int32)
    table[:, FIRST_ROW], table[:, NUM_ROWS] = first_rows, num_rows
    table[:, BATCH_SLOT], table[:, FIRST_POSITION] = batch_slots, first_positions
    return table
