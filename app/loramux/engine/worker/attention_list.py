"""One of a batch's attention lists. Layers whose heads are alike share theirs."""

from typing import NamedTuple

import torch

from loramux.engine.scheduling.drafting.policy import MAX_DRAFT_ROWS
from loramux.models.blocks.parts import Parts
from loramux.models.layout import Heads
from loramux_kernels import attention_lists as lists
from loramux_kernels.tiles import Ints


class Runs(NamedTuple):
    """Some of a step's chunks."""

    first_rows: Ints
    num_rows: Ints
    batch_slots: Ints
    first_positions: Ints


class AttentionList:
    """That of the decodes and their drafts, or that of the prefills."""

    def __init__(
        self, parts: Parts, heads: Heads, is_prefill: bool, max_sequences: int, max_batch_rows: int
    ) -> None:
        group, kernels = heads.num_heads // heads.num_kv_heads, parts.kernels
        self.name, self._is_prefill = f"{'prefill' if is_prefill else 'decode'} {heads}", is_prefill
        extra = lists.max_extra_tiles(heads.num_kv_heads, is_prefill) * kernels.SPLITS_KEYS
        if is_prefill:
            self.max_rows = kernels.prefill_tile_rows(group, heads.head_dim, parts.dtype)
            self.capacity = max_sequences + max_batch_rows // self.max_rows + extra
        else:
            self.max_rows = lists.decode_tile_rows(group)
            self.capacity = max_sequences * 3 // 2 + MAX_DRAFT_ROWS + extra
        self._max_extra_tiles, self._max_sequences = extra, max_sequences
        most_splits = 2 * extra if is_prefill or not extra else self.capacity
        shape = max(most_splits, 1), heads.num_kv_heads
        self.arrivals = torch.zeros(shape, dtype=torch.int32, device=parts.device)

    def count_programs(self, num_rows: int) -> int:
        """Few are spare for prefills, where even an idle one takes a whole multiprocessor."""
        if self._is_prefill:
            return max(num_rows // self.max_rows, self._max_extra_tiles) + 2
        return min(num_rows, self._max_sequences) + self._max_extra_tiles

    def make(self, runs: Runs, common_keys: Ints | None = None) -> Ints:
        table = lists.whole_tiles(*runs, self.max_rows)
        if not self._max_extra_tiles or not len(table):
            return table
        if common_keys is not None:
            table = lists.share_prefixes(table, common_keys, self.max_rows)
        return lists.split_by_key(table, self._max_extra_tiles, self._is_prefill)
