"""The twins of the kernels that give each run of rows its own weights."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux_kernels.paging import PagedAdapters
from loramux_kernels.tiles import (
    END,
    EVERYTHING,
    EXPERT,
    FIRST_ROW,
    NUM_ROWS,
    SLOT,
    START,
    TILE_COLUMNS,
    LoraTiles,
    Tiles,
)

_SHORT_TILE_ROWS = 4


def lora_tile_rows(num_rows: int) -> int:
    # Each tile copies its adapter's weights out of the pool, so tall ones are cheaper here.
    return 128


class _Factors:
    """Finds the factors that a work list needs. The indexing is numpy's, whose calls cost less."""

    def __init__(self, tiles: Tiles, adapters: PagedAdapters) -> None:
        table = tiles.used().cpu().numpy()
        self._table = table[table[:, START] == 0]  # the cuts by line are for a GPU's sake
        self._adapters = adapters
        slots, self._owners = np.unique(self._table[:, SLOT], return_inverse=True)
        self._descriptors = adapters.descriptors[slots].cpu().numpy()
        self._page_tables = adapters.page_tables[slots].cpu().numpy()
        self._is_tall = self._table[:, NUM_ROWS] > _SHORT_TILE_ROWS
        self._rows: dict[bytes, Tensor] = {}

    @classmethod
    def of(cls, tiles: LoraTiles, adapters: PagedAdapters) -> "_Factors":
        memo = tiles.expand.memo
        if "factors" not in memo:
            memo["factors"] = cls(tiles.expand, adapters)
        factors: _Factors = memo["factors"]
        return factors

    def read(self, entry: int, num_slices: int, width: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the tiles in groups of one rank and of like height, each for one batched product.

        A group is its rows, [tiles * height], and its factors, float32 [tiles, rank, width].
        """
        adapters = self._adapters
        entries = entry + 2 * num_slices * self._table[:, EXPERT]
        first_lines, lora_ranks = self._descriptors[self._owners, entries].T
        kinds = 2 * lora_ranks + self._is_tall
        for kind in set(kinds.tolist()) - {0, 1}:
            chosen, lora_rank = np.flatnonzero(kinds == kind), kind // 2
            steps = np.arange(lora_rank * adapters.lines_per_row(width), dtype=np.int32)
            lines = first_lines[chosen, None] + steps
            indices = lines // adapters.lines_per_page
            pages = self._page_tables[self._owners[chosen, None], indices]
            lines = lines + (pages - indices).astype(np.int64) * adapters.lines_per_page
            found = adapters.lines.index_select(0, self._on_device(lines))
            yield self._rows_of(chosen), found.view(len(chosen), lora_rank, -1)[..., :width].float()

    def _rows_of(self, chosen: NDArray[np.intp]) -> Tensor:
        """A short tile repeats its last row, so that writing back needs no mask."""
        key = chosen.tobytes()
        if key not in self._rows:
            table = self._table[chosen]
            first_rows, num_rows = table[:, FIRST_ROW, None], table[:, NUM_ROWS, None]
            offsets = np.minimum(np.arange(num_rows.max()), num_rows - 1)
            self._rows[key] = self._on_device(first_rows + offsets)
        return self._rows[key]

    def _on_device(self, indices: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(indices.ravel()).to(self._adapters.lines.device)


def lora_shrink(
    x: Tensor, adapters: PagedAdapters, tiles: LoraTiles, entry: int, num_slices: int
) -> Tensor:
    factors, width = _Factors.of(tiles, adapters), x.shape[1]
    low = x.new_zeros(1, len(x), num_slices, tiles.max_lora_rank, dtype=torch.float32)
    for index in range(num_slices):
        for rows, a in factors.read(entry + 2 * index, num_slices, width):
            inputs = x.index_select(0, rows).view(len(a), -1, width).float()
            products = torch.bmm(inputs, a.mT).flatten(0, 1)
            low[0, :, index, : a.shape[1]].index_copy_(0, rows, products)
    return low


def lora_expand(
    low: Tensor, adapters: PagedAdapters, tiles: LoraTiles, entry: int, widths: tuple[int, ...]
) -> Tensor:
    factors, low = _Factors.of(tiles, adapters), low.sum(0)
    delta = adapters.lines.new_zeros(len(low), sum(widths))
    for index, columns in enumerate(delta.split(widths, dim=1)):
        for rows, b in factors.read(entry + 2 * index + 1, len(widths), widths[index]):
            inputs = low[:, index, : b.shape[1]].index_select(0, rows).view(len(b), -1, b.shape[1])
            columns.index_copy_(0, rows, torch.bmm(inputs, b).flatten(0, 1).to(delta.dtype))
    return delta


def adapter_rows(
    default: Tensor, adapters: PagedAdapters, slots: Tensor, entry: int, rows: Tensor | None
) -> Tensor:
    rows = torch.zeros_like(slots) if rows is None else rows
    out = default.expand(len(slots), -1).clone()
    present = rows < adapters.descriptors[slots, entry, 1]
    if present.any():
        out[present] = adapters.read(slots[present], entry, rows[present], out.shape[1])
    return out


def routed_tiles(
    keys: Tensor, num_slots: int, by_slot: bool, max_rows: int, num_lanes: int
) -> Tiles:
    runs, rows = keys if by_slot else keys // num_slots, torch.arange(len(keys), device=keys.device)
    first_rows = rows[(rows - torch.searchsorted(runs, runs)) % max_rows == 0]
    table = keys.new_zeros(len(first_rows), TILE_COLUMNS)
    table[:, FIRST_ROW] = first_rows
    table[:, NUM_ROWS] = first_rows.diff(append=rows[-1:] + 1)
    table[:, SLOT], table[:, EXPERT] = keys[first_rows] % num_slots, keys[first_rows] // num_slots
    table[:, END] = EVERYTHING
    return Tiles(table, keys.new_tensor([len(table)]), max_rows, num_lanes)


def expert_matmul(x: Tensor, weights: Tensor, tiles: Tiles) -> Tensor:
    out = x.new_empty(len(x), weights.shape[1])
    for tile in tiles.used().tolist():
        rows = slice(tile[FIRST_ROW], tile[FIRST_ROW] + tile[NUM_ROWS])
        torch.mm(x[rows], weights[tile[EXPERT]].T, out=out[rows])
    return out
