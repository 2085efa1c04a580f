"""Medusa heads, read from their adapters' pages. Head k guesses the token k + 2 places on:

    x = h;  x += SiLU(W x + b), once for each block;  guess = argmax(U x)

U is the head's own in version 1, and the request's `lm_head` in version 2. A paged matrix times
some rows is what the LoRA shrink computes, so one launch serves every head of every adapter.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from loramux.engine.worker.adapter_pages import AdapterPages
from loramux.engine.worker.copies import to_device
from loramux.models.blocks.parts import Parts
from loramux.models.blocks.vocabulary import Head
from loramux.models.layout import length
from loramux.models.spec import HEAD
from loramux_kernels.tiles import (
    RANK_BLOCK,
    SGMV_TUNING_ROWS,
    Ints,
    LoraTiles,
    matrix_tiles,
    pieces,
)


class Medusa:
    def __init__(self, parts: Parts, head: Head, adapters: AdapterPages, max_heads: int) -> None:
        self._layout, self._kernels, self._device = parts.layout, parts.kernels, parts.device
        self._head, self._adapters, self._max_heads = head, adapters, max_heads

    def list_heads(self, heads_slots: Ints) -> tuple[Ints, Ints]:
        """For each head to run: its slot's index in `heads_slots`, and its number."""
        return pieces(np.minimum(self._adapters.heads_shapes[heads_slots, 0], self._max_heads), 1)

    def __call__(self, hidden: Tensor, heads_slots: Ints, heads: Ints, own_slots: Ints) -> Tensor:
        """One int32 guess for each row. The rows are ordered by `own_slots`, their requests'."""
        guesses = hidden.new_empty(len(hidden), dtype=torch.int32)
        forms = self._adapters.heads_shapes[heads_slots, 1:]
        for num_blocks, has_vocabulary in np.unique(forms, axis=0).tolist():
            rows = np.flatnonzero((forms == (num_blocks, has_vocabulary)).all(1))
            order = np.lexsort((heads[rows], heads_slots[rows]))  # so each matrix is read once
            slots, numbers = heads_slots[rows[order]], heads[rows[order]]
            columns = np.stack([rows[order], rows, np.argsort(order)])
            by_matrix, by_request, back = to_device(columns, self._device)
            x = hidden[by_matrix]
            for block in range(num_blocks):
                x = x + functional.silu(self._block(x, block, slots, numbers)).to(x.dtype)
            if has_vocabulary:
                entry, vocab_size = self._layout.medusa_entries[-1], self._layout.spec.vocab_size
                guesses[by_matrix] = (
                    self._times(x, entry, vocab_size, slots, numbers).argmax(1).int()
                )
            else:
                logits = self._head(x[back], self._adapters.table_batch(HEAD, own_slots[rows]))
                guesses[by_request] = logits.argmax(1).int()
        return guesses

    def compile(self, dtype: torch.dtype) -> None:
        """Launch each form of its kernels once, on slot 0, which has nothing to read."""
        for num_rows in SGMV_TUNING_ROWS:
            x = torch.zeros(
                num_rows, self._layout.spec.hidden_size, dtype=dtype, device=self._device
            )
            self._block(x, 0, np.zeros(num_rows, np.int32), np.zeros(num_rows, np.int32))

    def _block(self, x: Tensor, block: int, slots: Ints, heads: Ints) -> Tensor:
        entry, width = self._layout.medusa_entries[block], x.shape[1]
        on_slots, on_heads = (to_device(each, self._device) for each in (slots, heads))
        paged = self._adapters.paged
        bias = self._kernels.adapter_rows(x.new_zeros(width), paged, on_slots, entry + 1, on_heads)
        return self._times(x, entry, width, slots, heads) + bias

    def _times(self, x: Tensor, entry: int, num_outputs: int, slots: Ints, heads: Ints) -> Tensor:
        """Each row by its head's matrix, whose outputs are divided among the shards."""
        parallel, max_rows = self._layout.parallel, self._kernels.lora_tile_rows(1)
        height = length(parallel.share(num_outputs))
        tiles = self._adapters.upload_tiles(matrix_tiles(slots, heads, height, max_rows), max_rows)
        work = LoraTiles(tiles, tiles, -(-height // RANK_BLOCK) * RANK_BLOCK)
        splits = self._kernels.lora_shrink(x, self._adapters.paged, work, entry, 1)
        return parallel.join_columns(splits[:, :, 0, :height].sum(0), num_outputs)
