"""The device's part in speculation: put guesses in place, judge them, and make new ones.

The host sees no result until a step later, so each step learns here how far the last one got.
`scheduling/drafting/speculator.py` has the scheme.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.engine.scheduling.plan import Draft
from loramux.engine.worker.batch_buffer import BatchBuffer
from loramux.engine.worker.batch_slots import BatchSlots
from loramux.engine.worker.chunks import Chunks
from loramux.engine.worker.copies import to_device, to_host
from loramux.engine.worker.medusa import Medusa
from loramux_kernels.tiles import Ints, pieces


@dataclass(frozen=True)
class PendingVerdicts:
    """On their way to the host."""

    batch_slots: list[int]
    num_accepted: Tensor
    guess_owners: list[int]
    """The batch slot of each of `guesses`."""
    guesses: Tensor | None


class Verifier:
    def __init__(self, batch_slots: BatchSlots, buffer: BatchBuffer, medusa: Medusa) -> None:
        self._token_ids, self._buffer, self._medusa = batch_slots.token_ids, buffer, medusa
        self._device = self._token_ids.device
        self._num_accepted = self._token_ids.new_zeros(len(self._token_ids))
        """By batch slot, in its last chunk that had drafts."""

    def place(self, chunks: Chunks, drafts: list[Draft]) -> None:
        """Move a filled batch to where its sequences really are, and write the guesses there."""
        if chunks.follows_drafts.any():
            self._buffer.move_on(chunks, self._num_accepted)
        sent = [draft for draft in drafts if draft.guess]
        if not sent:
            return
        indices = np.array([draft.chunk for draft in sent])
        lengths = np.array([len(draft.guess) for draft in sent])
        owners, depths = pieces(chunks.num_drafts[indices], 1)
        # The token for position p is at p + offset among all the guesses.
        offsets = np.cumsum(lengths) - lengths - chunks.first_positions[indices] - 1
        rows = chunks.first_rows[indices][owners] + 1 + depths
        columns = [rows, chunks.batch_slots[indices][owners], offsets[owners]]
        packed = np.concatenate([*columns, *(draft.guess for draft in sent)]).astype(np.int32)
        sizes = [len(rows)] * 3 + [int(lengths.sum())]
        on_rows, batch_slots, on_offsets, guesses = to_device(packed, self._device).split(sizes)
        positions = self._buffer.field("positions", chunks.num_rows)[on_rows]
        self._token_ids[batch_slots, positions] = guesses[positions + on_offsets]

    def judge(
        self,
        chunks: Chunks,
        drafts: list[Draft],
        inputs: Tensor,
        hidden: Tensor,
        sampled: Tensor,
        positions: Ints,
    ) -> PendingVerdicts:
        """Count the drafts that equal the tokens sampled in their places, up to the first miss.

        `inputs` has each row's token. `hidden`, `sampled` and `positions` are of the sampled rows.
        """
        indices = np.array([draft.chunk for draft in drafts])
        counts, batch_slots = chunks.num_drafts[indices], chunks.batch_slots[indices]
        firsts = np.searchsorted(chunks.sampled_chunks, indices)
        depths = np.arange(counts.max())
        is_draft = depths < counts[:, None]
        chosen_at = np.where(is_draft, firsts[:, None] + depths, 0)
        drafted_at = np.where(is_draft, chunks.sampled_rows[chosen_at] + 1, 0)
        grid = to_device(np.stack([chosen_at, drafted_at, is_draft]), self._device)
        agrees = (sampled[grid[0]] == inputs[grid[1]]) * grid[2]
        num_accepted = agrees.cumprod(1).sum(1, dtype=torch.int32)
        self._num_accepted[to_device(batch_slots, self._device)] = num_accepted

        guess_owners, guesses = [], None
        heads_slots = np.array([draft.heads_slot for draft in drafts], np.int32)
        if heads_slots.any():
            owners, heads = self._medusa.list_heads(heads_slots)
            columns: list[NDArray[Any]] = [
                owners,
                firsts[owners],
                batch_slots[owners],
                positions[firsts][owners] + heads,
            ]
            on_owners, rows, slots, places = to_device(np.stack(columns), self._device)
            gained = num_accepted[on_owners]
            own_slots = chunks.slots[indices][owners]
            guesses = self._medusa(hidden[rows + gained], heads_slots[owners], heads, own_slots)
            self._token_ids[slots, places + gained + 1] = guesses
            guess_owners, guesses = batch_slots[owners].tolist(), to_host(guesses)
        return PendingVerdicts(batch_slots.tolist(), to_host(num_accepted), guess_owners, guesses)
