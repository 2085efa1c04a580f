"""PyTorch references for the kernels that give each run of rows its own weights."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from loramux_kernels.operands import Activation, Activations, Product
from loramux_kernels.paging import PagedAdapters
from loramux_kernels.reference.elementwise import activate_and_multiply
from loramux_kernels.tiles import (
    END,
    EVERYTHING,
    EXPERT,
    FIRST_ROW,
    NO_EXPERT,
    NUM_ROWS,
    SLOT,
    START,
    TILE_COLUMNS,
    Ints,
    LoraTiles,
    Tiles,
)

Lines = NDArray[np.int64]

_SHORT_TILE_ROWS = 4


def lora_tile_rows(num_rows: int) -> int:
    # Each tile copies its adapter's weights out of the pool, so tall ones are cheaper here.
    return 128


class _TileGroup(NamedTuple):
    """Tiles of one rank and of like height, which run as one batched product."""

    lora_rank: int
    tiles: NDArray[np.intp]
    """[tiles, 1]: their places in the list."""
    owners: NDArray[np.intp]
    """[tiles, 1]: their adapters' places among the list's."""
    rows: Tensor
    """[tiles * height]. A short tile repeats its last row, so that writing back needs no mask."""


class _Factors:
    """Finds the factors that a work list needs. The indexing is numpy's, whose calls cost less."""

    def __init__(self, tiles: Tiles, adapters: PagedAdapters) -> None:
        table = tiles.used().cpu().numpy()
        self._table = table[table[:, START] == 0]  # the cuts by line are for a GPU's sake
        self._adapters = adapters
        slots, self._owners = np.unique(self._table[:, SLOT], return_inverse=True)
        self._descriptors = adapters.descriptors[slots].cpu().numpy()
        pages = adapters.page_tables[slots].cpu().numpy()
        # What to add to the number of a line in each page of an adapter, to find it in the pool.
        self._shifts = (pages - np.arange(pages.shape[1])) * adapters.lines_per_page
        self._groups: dict[bytes, list[_TileGroup]] = {}

    @classmethod
    def of(cls, tiles: LoraTiles, adapters: PagedAdapters) -> "_Factors":
        memo = tiles.expand.memo
        if "factors" not in memo:
            memo["factors"] = cls(tiles.expand, adapters)
        factors: _Factors = memo["factors"]
        return factors

    def locate(self, entry: int, num_slices: int, width: int) -> Iterator[tuple[_TileGroup, Lines]]:
        """Each group, and where in the pool its factors lie: [tiles, rank * lines of a row]."""
        entries = entry + 2 * num_slices * self._table[:, EXPERT]
        first_lines, lora_ranks = self._descriptors[self._owners, entries].T
        key = lora_ranks.tobytes()
        if key not in self._groups:
            self._groups[key] = list(self._group(lora_ranks))
        for group in self._groups[key]:
            num_lines = group.lora_rank * self._adapters.lines_per_row(width)
            lines = first_lines[group.tiles] + np.arange(num_lines, dtype=np.int32)
            yield group, lines + self._shifts[group.owners, lines // self._adapters.lines_per_page]

    def _group(self, lora_ranks: Ints) -> Iterator[_TileGroup]:
        kinds = 2 * lora_ranks + (self._table[:, NUM_ROWS] > _SHORT_TILE_ROWS)
        for kind in set(kinds.tolist()) - {0, 1}:
            tiles = np.flatnonzero(kinds == kind)[:, None]
            first_rows, num_rows = self._table[tiles, FIRST_ROW], self._table[tiles, NUM_ROWS]
            rows = first_rows + np.minimum(np.arange(num_rows.max()), num_rows - 1)
            on_device = torch.from_numpy(rows.ravel()).to(self._adapters.lines.device)
            yield _TileGroup(kind // 2, tiles, self._owners[tiles], on_device)


def _copy_out(pool: Tensor, group: _TileGroup, lines: Lines, width: int) -> Tensor:
    """A group's factors, as float32 [tiles, rank, width]."""
    found = pool.index_select(0, torch.from_numpy(lines.ravel()).to(pool.device))
    return found.view(len(lines), group.lora_rank, -1)[..., :width].float()


def _sum_in_place(pool: Tensor, lines: Lines, weights: Tensor) -> Tensor:
    """weights @ factor for tiles of one row, [tiles, rank], without copying the factors out."""
    num_tiles, lora_rank = weights.shape
    bags = lines.reshape(num_tiles, lora_rank, -1).swapaxes(1, 2).reshape(-1, lora_rank)
    each_bag = weights.repeat_interleave(len(bags) // num_tiles, dim=0)
    sums = functional.embedding_bag(
        torch.from_numpy(bags), pool, mode="sum", per_sample_weights=each_bag
    )
    return sums.view(num_tiles, -1)


def lora_shrink(
    x: Tensor, adapters: PagedAdapters, tiles: LoraTiles, entry: int, num_slices: int
) -> Tensor:
    factors, width = _Factors.of(tiles, adapters), x.shape[1]
    a_output = x.new_zeros(1, len(x), num_slices, tiles.max_lora_rank, dtype=torch.float32)
    for index in range(num_slices):
        for group, lines in factors.locate(entry + 2 * index, num_slices, width):
            inputs = x.index_select(0, group.rows).view(len(lines), -1, width).float()
            products = torch.bmm(inputs, _copy_out(adapters.lines, group, lines, width).mT)
            a_output[0, :, index, : group.lora_rank].index_copy_(
                0, group.rows, products.flatten(0, 1)
            )
    return a_output


def lora_expand(
    a_output: Tensor, adapters: PagedAdapters, tiles: LoraTiles, entry: int, widths: tuple[int, ...]
) -> Tensor:
    factors, pool, a_output = _Factors.of(tiles, adapters), adapters.lines, a_output.sum(0)
    delta = pool.new_zeros(len(a_output), sum(widths))
    for index, columns in enumerate(delta.split_with_sizes(widths, dim=1)):
        for group, lines in factors.locate(entry + 2 * index + 1, len(widths), widths[index]):
            inputs = a_output[:, index, : group.lora_rank].index_select(0, group.rows)
            if len(inputs) == len(lines) and pool.is_cpu and pool.dtype == torch.float32:
                products = _sum_in_place(pool, lines, inputs)[:, : widths[index]]
            else:
                b = _copy_out(pool, group, lines, widths[index])
                products = torch.bmm(inputs.view(len(b), -1, group.lora_rank), b).flatten(0, 1)
            columns.index_copy_(0, group.rows, products.to(delta.dtype))
    return delta


def expand_and_activate(
    gate_up: Product,
    a_output: Tensor,
    adapters: PagedAdapters,
    tiles: LoraTiles,
    entry: int,
    activation: Activation,
) -> Activations:
    delta = lora_expand(a_output, adapters, tiles, entry, (gate_up.base.shape[-1] // 2,) * 2)
    return activate_and_multiply(gate_up._replace(delta=delta), activation)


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
    keys: Tensor, num_slots: int, by_slot: bool, max_rows: int, num_programs: int
) -> Tiles:
    keys = keys[keys != NO_EXPERT]
    runs, rows = keys if by_slot else keys // num_slots, torch.arange(len(keys), device=keys.device)
    first_rows = rows[(rows - torch.searchsorted(runs, runs)) % max_rows == 0]
    table = keys.new_zeros(len(first_rows), TILE_COLUMNS)
    table[:, FIRST_ROW] = first_rows
    table[:, NUM_ROWS] = first_rows.diff(append=rows[-1:] + 1)
    table[:, SLOT], table[:, EXPERT] = keys[first_rows] % num_slots, keys[first_rows] // num_slots
    table[:, END] = EVERYTHING
    return Tiles(table, keys.new_tensor([len(table)]), max_rows, num_programs)
