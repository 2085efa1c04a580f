"""Attention's work lists: which rows meet which keys, in pieces that fill a GPU."""

import numpy as np
from numpy.typing import NDArray

from loramux_kernels.tiles import (
    BATCH_SLOT,
    BUSY_PROGRAMS,
    END_KEY,
    FIRST_KEY,
    FIRST_POSITION,
    FIRST_ROW,
    FIRST_SPLIT,
    NUM_ROWS,
    NUM_SPLITS,
    ONLY_ROW,
    Ints,
    pieces,
    row_tiles,
)

_KEY_BLOCK = 64
_LEAST_DECODE_KEYS = 256  # in a split, which must repay its merging
_LEAST_PREFILL_KEYS = 768


def decode_tile_rows(queries_per_kv_head: int) -> int:
    """A product on tensor cores has 16 queries at least, so this many tokens cost as one."""
    return max(16 // queries_per_kv_head, 1)


def whole_tiles(
    first_rows: Ints, num_rows: Ints, batch_slots: Ints, first_positions: Ints, max_rows: int
) -> Ints:
    """A list in the order of the rows, in which each tile has all its keys."""
    table, owners, offsets = row_tiles(first_rows, num_rows, max_rows)
    table[:, BATCH_SLOT] = batch_slots[owners]
    table[:, FIRST_POSITION] = first_positions[owners] + offsets
    table[:, END_KEY] = table[:, FIRST_POSITION] + table[:, NUM_ROWS]
    table[:, NUM_SPLITS] = 1
    return table


def share_prefixes(whole: Ints, common_keys: Ints, max_rows: int) -> Ints:
    """Let neighbouring decodes read their common keys once. It needs `split_by_key` after it.

    `common_keys` says, for each row of the batch, how many keys it has in common with the row
    before. A group of rows gets one tile for those, and one for each row's own. Not for windows.
    """
    links = np.pad(common_keys[whole[:, FIRST_ROW]] // _KEY_BLOCK * _KEY_BLOCK, 1)
    # A link gives way to a longer one beside it, so that those of a chain are all as long.
    links = links[1:-1] * (
        links[1:-1] >= np.maximum(links[:-2], links[2:]).clip(_LEAST_DECODE_KEYS)
    )
    if max_rows == 1 or not links.any():
        return whole
    chains = np.flatnonzero(links == 0).astype(np.int32)
    groups, _, _ = row_tiles(chains, np.diff(chains, append=len(whole)), max_rows)
    firsts, sizes = groups[groups[:, NUM_ROWS] > 1][:, [FIRST_ROW, NUM_ROWS]].T

    shared = whole[firsts]
    shared[:, NUM_ROWS], shared[:, END_KEY] = sizes, links[firsts + 1]
    owners, places = pieces(sizes, 1)
    table, members = whole.copy(), firsts[owners] + places
    table[members, FIRST_ROW], table[members, NUM_ROWS] = shared[owners, FIRST_ROW], sizes[owners]
    table[members, FIRST_KEY], table[members, ONLY_ROW] = shared[owners, END_KEY], places + 1
    return np.concatenate([shared, table])


def max_extra_tiles(num_kv_heads: int, is_prefill: bool) -> int:
    """How many tiles `split_by_key` may add."""
    return -(-BUSY_PROGRAMS // num_kv_heads // (2 if is_prefill else 1))


def split_by_key(table: Ints, max_extra: int, is_prefill: bool) -> Ints:
    """Cut each tile that has more than its share of the keys, and put the longest work first.

    So a small batch, one long context, or a short chunk after a long prefix still fills the GPU.
    Without shared prefixes, the splits are among the first `2 * max_extra` tiles.
    """
    lengths = table[:, END_KEY] - table[:, FIRST_KEY]
    share = (int(lengths.sum()) // max_extra // _KEY_BLOCK + 1) * _KEY_BLOCK
    keys_per_split = max(share, _LEAST_PREFILL_KEYS if is_prefill else _LEAST_DECODE_KEYS)
    work = np.bincount(table[:, FIRST_ROW], lengths)[table[:, FIRST_ROW]]
    order = np.lexsort((table[:, FIRST_ROW], -work))
    owners, offsets = pieces(lengths[order], keys_per_split)
    table = table[order[owners]]
    table[:, FIRST_KEY] += offsets
    table[:, END_KEY] = np.minimum(table[:, FIRST_KEY] + keys_per_split, table[:, END_KEY])
    first_splits = np.flatnonzero(np.diff(table[:, FIRST_ROW], prepend=-1))
    counts = np.diff(first_splits, append=len(table))
    table[:, FIRST_SPLIT], table[:, NUM_SPLITS] = first_splits.repeat(counts), counts.repeat(counts)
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
