"""The adapters in one shard's pool: their slots, their page tables, and what each one needs."""

import numpy as np
import torch
from torch import Tensor

from loramux.adapters.packing import AdapterProfile, PackedAdapter, choose_line_width
from loramux.adapters.weights import MAX_LORA_RANK
from loramux.engine.worker.copies import to_device
from loramux.models.batch import AdapterBatch, TableBatch, TableEdit
from loramux.models.layout import ShardLayout
from loramux.models.spec import EMBEDDING, HEAD, Site
from loramux_kernels.interface import Kernels
from loramux_kernels.paging import PagedAdapters
from loramux_kernels.tiles import RANK_BLOCK, Ints, LoraTiles, Tiles, lora_tiles

MAX_ADAPTER_PAGES = 32768
"""Sets the width of the page tables: 64 GiB with the 2 MiB pages of an 8B Llama."""


def count_adapter_slots(max_sequences: int) -> int:
    """Enough that every sequence can have its own adapter, beside the pinned and the idle ones."""
    return max(1024, 2 * max_sequences)


class AdapterPages:
    """A slot is only a row of two tables: it costs no pool memory, and limits no rank."""

    max_rank_blocks = MAX_LORA_RANK // RANK_BLOCK

    def __init__(self, pool: Tensor, layout: ShardLayout, kernels: Kernels, num_slots: int) -> None:
        num_pages, page_elements = pool.shape
        line = choose_line_width(layout, pool.dtype)
        self._kernels = kernels
        self._device = pool.device
        self.paged = PagedAdapters(
            lines=pool.view(-1, line),
            lines_per_page=page_elements // line,
            page_tables=pool.new_zeros(
                num_slots, min(num_pages, MAX_ADAPTER_PAGES), dtype=torch.int32
            ),
            descriptors=pool.new_zeros(num_slots, layout.num_entries, 2, dtype=torch.int32),
        )
        self.lora_ranks = np.zeros(num_slots, np.int32)
        self.heads_shapes = np.zeros((num_slots, 3), np.int32)
        """Of each slot's Medusa heads: their number, their blocks, whether they are version 1."""
        self.num_labels = np.zeros(num_slots, np.int32)
        self._has_vectors = np.zeros(num_slots, bool)
        self._changes_table = {site: np.zeros(num_slots, bool) for site in (EMBEDDING, HEAD)}
        self._profiles: dict[int, AdapterProfile] = {}
        self._token_ids: dict[tuple[int, Site], Tensor | None] = {}

    def assign(self, slot: int, profile: AdapterProfile) -> None:
        """Record who is moving into a slot. No step uses the slot until `map` has run too."""
        self._profiles[slot] = profile
        self.lora_ranks[slot] = profile.max_lora_rank
        self.heads_shapes[slot] = profile.heads[:3] if profile.heads else 0
        self.num_labels[slot] = profile.num_labels
        self._has_vectors[slot] = profile.has_vectors
        for site, changes in self._changes_table.items():
            change = profile.table_changes.get(site)
            changes[slot] = change is not None
            self._token_ids[slot, site] = None
            if change and change.token_ids is not None:
                token_ids = change.token_ids.int().numpy()
                self._token_ids[slot, site] = to_device(token_ids, self._device)

    def map(self, slot: int, pages: list[int], packed: PackedAdapter) -> None:
        """Point a slot's tables at the pages that hold its adapter."""
        self.paged.page_tables[slot, : len(pages)] = torch.tensor(pages, dtype=torch.int32)
        self.paged.descriptors[slot] = torch.from_numpy(packed.descriptor)

    def max_lora_rank(self, slots: Ints) -> int:
        """The rank that LoRA buffers need for these slots; 0 if all are the base model's."""
        if not slots.any():
            return 0
        return max(-(-int(self.lora_ranks[slots].max()) // RANK_BLOCK), 1) * RANK_BLOCK

    def any_has_vectors(self, slots: Ints) -> bool:
        return bool(self._has_vectors[slots].any())

    def table_batch(self, site: Site, row_slots: Ints) -> TableBatch | None:
        """Describe rows, ordered by slot, to the embedding or the head; None if none changes it."""
        changes = self._changes_table[site][row_slots]
        if not changes.any():
            return None
        edits = []
        for slot in np.unique(row_slots[changes]).tolist():
            profile = self._profiles[slot]
            rows = slice(*np.searchsorted(row_slots, [slot, slot + 1]).tolist())
            replaces, token_ids = (
                profile.table_changes[site].replaces_table,
                self._token_ids[slot, site],
            )
            edits.append(TableEdit(rows, slot, replaces, token_ids, profile.vocab_size))
        return TableBatch(self.adapter_batch(row_slots), edits)

    def adapter_batch(self, row_slots: Ints) -> AdapterBatch:
        """Describe rows that run outside the graphs."""
        height = self._kernels.lora_tile_rows(1)
        tables = lora_tiles(row_slots, self.lora_ranks, height)
        shrink, expand = (self.upload_tiles(table, height) for table in tables)
        work = LoraTiles(shrink, expand, self.max_lora_rank(row_slots) or RANK_BLOCK)
        return AdapterBatch(self.paged, to_device(row_slots, self._device), work, has_vectors=True)

    def upload_tiles(self, table: Ints, max_rows: int) -> Tiles:
        count = to_device(np.array([len(table)], np.int32), self._device)
        return Tiles(to_device(table, self._device), count, max_rows, max(len(table), 1))
