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

TILE_COLUMNS = 8
FIRST_ROW, NUM_ROWS = 0, 1
# In LoRA and expert tiles. A shrink tile covers the ranks from START up to END. An expand tile
# covers the lines from START up to END in each group of EXPAND_LINES lines of the output.
SLOT, EXPERT, START, END = 2, 3, 4, 5
# In attention tiles. Long work is cut by key into NUM_SPLITS tiles, the first at FIRST_SPLIT.
BATCH_SLOT, FIRST_POSITION, FIRST_KEY, END_KEY, FIRST_SPLIT, NUM_SPLITS = 2, 3, 4, 5, 6, 7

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
_BUSY_PROGRAMS = 256
_KEY_BLOCK = 128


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


def _row_tiles(first_rows: Ints, num_rows: Ints, max_rows: int) -> tuple[Ints, Ints, Ints]:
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
    table, owners, _ = _row_tiles(first_rows, num_rows, max_rows)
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
    table, owners, _ = _row_tiles(first_rows, np.diff(first_rows, append=len(row_slots)), max_rows)
    table[:, SLOT], table[:, EXPERT] = (
        row_slots[first_rows[owners]],
        row_matrices[first_rows[owners]],
    )
    step = -(-height // (_BUSY_PROGRAMS * RANK_BLOCK)) * RANK_BLOCK
    owners, starts = pieces(np.full(len(table), height), step)
    table = table[owners]
    table[:, START], table[:, END] = starts, starts + step
    return table


def attention_tiles(
    first_rows: Ints, num_rows: Ints, batch_slots: Ints, first_positions: Ints, max_rows: int
) -> Ints:
    """Return an attention list, the longest work first."""
    table, owners, offsets = _row_tiles(first_rows, num_rows, max_rows)
    table[:, BATCH_SLOT] = batch_slots[owners]
    table[:, FIRST_POSITION] = first_positions[owners] + offsets
    table[:, END_KEY] = table[:, FIRST_POSITION] + table[:, NUM_ROWS]
    table[:, NUM_SPLITS] = 1
    return table[np.argsort(-table[:, END_KEY], kind="stable")]


def sequence_tiles(
    first_rows: Ints, num_rows: Ints, batch_slots: Ints, first_positions: Ints
) -> Ints:
    """Return a recurrent layer's list, in which no chunk is cut."""
    table = np.zeros((len(first_rows), TILE_COLUMNS), np.int32)
    table[:, FIRST_ROW], table[:, NUM_ROWS] = first_rows, num_rows
    table[:, BATCH_SLOT], table[:, FIRST_POSITION] = batch_slots, first_positions
    return table


def decode_tile_rows(queries_per_kv_head: int) -> int:
    """A product on tensor cores has 16 queries at least, so this many tokens cost as one."""
    return max(16 // queries_per_kv_head, 1)


def max_extra_tiles(num_kv_heads: int, is_prefill: bool) -> int:
    """How many tiles `split_by_key` may add. Splits come first, and are at most twice as many."""
    return -(-_BUSY_PROGRAMS // num_kv_heads // (2 if is_prefill else 1))


def split_by_key(whole: Ints, max_extra: int, is_prefill: bool) -> Ints:
    """Cut each tile that has more than its share of the list's keys.

    So a small batch, one long context, or a short chunk after a long prefix still fills the GPU.
    """
    lengths = whole[:, END_KEY]
    share = int(lengths.sum()) // max_extra if max_extra else EVERYTHING
    # A prefill's splits are eight times as tall, and so cost more to merge.
    keys_per_split = max(share // _KEY_BLOCK + 1, 6 if is_prefill else 2) * _KEY_BLOCK
    if not len(whole) or lengths[0] <= keys_per_split:
        return whole
    owners, first_keys = pieces(lengths, keys_per_split)
    table = whole[owners]
    table[:, FIRST_KEY] = first_keys
    table[:, END_KEY] = np.minimum(first_keys + keys_per_split, lengths[owners])
    table[:, FIRST_SPLIT] = np.arange(len(owners)) - first_keys // keys_per_split
    table[:, NUM_SPLITS] = -(-lengths[owners] // keys_per_split)
    return table


def position_cells(
    table: Ints, moves: NDArray[np.bool_]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows and columns of a decode list that grow when the tiles in `moves` run later on."""
    grows = np.zeros(table.shape, bool)
    grows[:, FIRST_POSITION] = moves
    grows[:, END_KEY] = moves & (table[:, END_KEY] == table[:, FIRST_POSITION] + table[:, NUM_ROWS])
    rows, columns = grows.nonzero()
    return rows, columns
