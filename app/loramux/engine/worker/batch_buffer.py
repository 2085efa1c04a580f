"""From a plan's chunks to the `Batch` that the model reads, in one copy to the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loramux.engine.worker.adapter_pages import AdapterPages
from loramux.engine.worker.attention_list import AttentionList, Runs
from loramux.engine.worker.batch_slots import BatchSlots
from loramux.engine.worker.chunks import Chunks
from loramux.engine.worker.copies import staged, to_device
from loramux.models.batch import AdapterBatch, Batch
from loramux.models.blocks.parts import Parts
from loramux.models.layout import Heads
from loramux_kernels import tiles
from loramux_kernels.attention_lists import position_cells
from loramux_kernels.interface import AttentionTiles, SequenceTiles, TokenPlaces
from loramux_kernels.tiles import BATCH_SLOT, TILE_COLUMNS, LoraTiles, Tiles

_ROW_FIELDS = ("batch_slots", "positions", "rope_rows", "slots")
_ALIGNMENT = 4  # in int32s; Triton compiles a kernel again for a pointer off a 16-byte boundary
# A graph's grids are fixed, and a program with no tile ends at once. On an H100, 48 to 128 programs
# made little difference to rank-16 adapters.
_MOST_PROGRAMS = 96
_SPARE_SHRINK_PROGRAMS = 15  # for the blocks of a large rank in a small batch
_RECURRENT_PREFILLS = 8  # that run side by side; each is many programs


class BatchShape(NamedTuple):
    """All that decides which kernels a step launches, and with which grids."""

    num_rows: int
    has_prefill: bool
    max_lora_rank: int
    """0 when no row has an adapter."""
    has_vectors: bool


class BatchBuffer:
    """One int32 array at a fixed address: the work lists' lengths, the rows' fields, the lists."""

    def __init__(
        self,
        parts: Parts,
        pool: Tensor,
        batch_slots: BatchSlots,
        adapters: AdapterPages,
        max_rows: int,
    ) -> None:
        layout, kernels, device = parts.layout, parts.kernels, pool.device
        self._side_stream = parts.side_stream
        self._kernels = kernels
        self._kv = layout.page.view_kv(pool, batch_slots.block_tables)
        self._states = layout.page.view_states(pool, batch_slots.block_tables[-1])
        self._adapters = adapters
        self._long_rope_offset = parts.num_positions
        self._max_sequences = max_sequences = len(batch_slots.token_ids)

        self._batch_slots = batch_slots
        has_windows = any(each.window for each in layout.spec.attention)
        self._shares_prefixes = kernels.SPLITS_KEYS and not has_windows
        self._attention = {
            heads: [
                AttentionList(parts, heads, is_prefill, max_sequences, max_rows)
                for is_prefill in (False, True)
            ]
            for heads in dict.fromkeys(layout.heads.values())
        }
        capacities = {
            each.name: each.capacity for both in self._attention.values() for each in both
        }
        if self._states:
            capacities |= dict.fromkeys(("recurrent decode", "recurrent prefill"), max_sequences)
        lora_capacity = max_sequences + max_rows // kernels.lora_tile_rows(1)
        capacities["expand"] = lora_capacity * tiles.EXPAND_LINES
        # Last, since it is far larger than usual need and only its used part is copied.
        capacities["shrink"] = lora_capacity * adapters.max_rank_blocks

        sizes = {f"{name}_count": 1 for name in capacities} | dict.fromkeys(_ROW_FIELDS, max_rows)
        sizes |= {name: capacity * TILE_COLUMNS for name, capacity in capacities.items()}
        self._regions, end = {}, 0
        for name, size in sizes.items():
            self._regions[name] = slice(end, end + size)
            end += -(-size // _ALIGNMENT) * _ALIGNMENT

        self._host = np.zeros(end, np.int32)
        self._device = torch.zeros(end, dtype=torch.int32, device=device)

    def clear(self) -> None:
        """Describe an empty batch."""
        self._device.zero_()
        self._device[self._regions["batch_slots"]] = -1

    def measure(self, chunks: Chunks) -> BatchShape:
        """The smallest shape that holds these chunks."""
        return BatchShape(
            chunks.num_rows,
            has_prefill=not chunks.decodes.all(),
            max_lora_rank=self._adapters.max_lora_rank(chunks.slots),
            has_vectors=self._adapters.any_has_vectors(chunks.slots),
        )

    def fill(self, chunks: Chunks, shape: BatchShape) -> None:
        """Describe `chunks` on the device, padded to `shape`."""
        positions = np.arange(chunks.num_rows, dtype=np.int32)
        positions += chunks.per_row(chunks.first_positions - chunks.first_rows)
        rope_rows = positions + chunks.per_row(chunks.long_rope) * self._long_rope_offset
        slots = chunks.per_row(chunks.slots)
        fields = (chunks.per_row(chunks.batch_slots), positions, rope_rows, slots)
        for name, values in zip(_ROW_FIELDS, fields, strict=True):
            region = self._host[self._regions[name]]
            region[: len(values)] = values
            region[len(values) : shape.num_rows] = -1 if name == "batch_slots" else 0

        single = chunks.decodes
        columns = (chunks.first_rows, chunks.lengths, chunks.batch_slots, chunks.first_positions)
        decodes = Runs(*(column[single] for column in columns))
        prefills = Runs(*(column[~single] for column in columns)) if shape.has_prefill else None
        common_keys = self._batch_slots.count_common_keys(chunks) if self._shares_prefixes else None
        lists = {}  # in the order of their regions
        for decode, prefill in self._attention.values():
            lists[decode.name] = decode.make(decodes, common_keys)
            if prefills:
                lists[prefill.name] = prefill.make(prefills)
        if self._states:
            lists["recurrent decode"] = tiles.sequence_tiles(*decodes)
            if prefills:
                lists["recurrent prefill"] = tiles.sequence_tiles(*prefills)
        if shape.max_lora_rank:
            height = self._kernels.lora_tile_rows(shape.num_rows)
            shrink, expand = tiles.lora_tiles(slots, self._adapters.lora_ranks, height)
            lists |= {"expand": expand, "shrink": shrink}

        end = 0
        for name, table in lists.items():
            self._host[self._regions[f"{name}_count"]] = len(table)
            self._host[self._regions[name]][: table.size] = table.ravel()
            end = self._regions[name].start + table.size
        self._device[:end].copy_(staged(self._host[:end], self._device.device), non_blocking=True)

    def move_on(self, chunks: Chunks, num_accepted: Tensor) -> None:
        """Add `num_accepted`, by batch slot, to the positions of the chunks that follow drafts."""
        rows = np.flatnonzero(chunks.per_row(chunks.follows_drafts))
        row_slots = chunks.per_row(chunks.batch_slots)[rows]
        cells = [self._regions[name].start + rows for name in ("positions", "rope_rows")]
        batch_slots = [row_slots, row_slots]
        for decode, _ in self._attention.values():
            region, count = self._regions[decode.name], self._regions[f"{decode.name}_count"]
            table = self._host[region].reshape(-1, TILE_COLUMNS)[: self._host[count.start]]
            moved, columns = position_cells(table, np.isin(table[:, BATCH_SLOT], row_slots))
            cells.append(region.start + moved * TILE_COLUMNS + columns)
            batch_slots.append(table[moved, BATCH_SLOT])
        indices = np.stack([np.concatenate(cells), np.concatenate(batch_slots)])
        on_device = to_device(indices, self._device.device)
        self._device.index_add_(0, on_device[0], num_accepted[on_device[1]])

    def field(self, name: str, num_rows: int) -> Tensor:
        """One of the rows' fields, on the device."""
        return self._device[self._regions[name]][:num_rows]

    def view(self, shape: BatchShape) -> Batch:
        """Views of the buffer: a graph that records them sees whatever `fill` wrote last."""
        batch_slots, positions, rope_rows, slots = (
            self.field(f, shape.num_rows) for f in _ROW_FIELDS
        )
        adapters = None
        if shape.max_lora_rank:
            height = self._kernels.lora_tile_rows(shape.num_rows)
            work = LoraTiles(
                self._list(
                    "shrink", height, min(shape.num_rows + _SPARE_SHRINK_PROGRAMS, _MOST_PROGRAMS)
                ),
                self._list("expand", height, min(shape.num_rows, _MOST_PROGRAMS)),
                shape.max_lora_rank,
            )
            adapters = AdapterBatch(self._adapters.paged, slots, work, shape.has_vectors)
        return Batch(
            places=TokenPlaces(batch_slots, positions, rope_rows),
            token_ids=self._batch_slots.token_ids,
            attention={heads: self._view_attention(heads, shape) for heads in self._attention},
            kv=self._kv,
            sequences=self._view_sequences(shape) if self._states else None,
            states=self._states,
            adapters=adapters,
        )

    def _view_attention(self, heads: Heads, shape: BatchShape) -> AttentionTiles:
        decode, prefill = (
            self._list(each.name, each.max_rows, each.count_programs(shape.num_rows))
            for each in self._attention[heads]
        )
        first, second = (each.arrivals for each in self._attention[heads])
        prefills = prefill if shape.has_prefill else None
        return AttentionTiles(decode, prefills, (first, second), self._side_stream)

    def _view_sequences(self, shape: BatchShape) -> SequenceTiles:
        decode = self._list("recurrent decode", 1, min(shape.num_rows, self._max_sequences))
        prefill = self._list("recurrent prefill", shape.num_rows, _RECURRENT_PREFILLS)
        return SequenceTiles(decode, prefill if shape.has_prefill else None, self._side_stream)

    def _list(self, name: str, max_rows: int, num_programs: int) -> Tiles:
        table = self._device[self._regions[name]].view(-1, TILE_COLUMNS)
        return Tiles(table, self._device[self._regions[f"{name}_count"]], max_rows, num_programs)
