"""A plan's chunks as columns, and the rows of the batch that they make."""

from itertools import chain

import numpy as np
from numpy.typing import NDArray

from loramux.engine.scheduling.plan import Chunk, StepPlan
from loramux_kernels.tiles import Ints, pieces


class Chunks:
    def __init__(self, plan: StepPlan) -> None:
        flat = np.fromiter(chain.from_iterable(plan.chunks), np.int32)
        table = flat.reshape(-1, len(Chunk._fields)).T
        self.slots, self.batch_slots, self.first_positions, self.lengths = table[:4]
        self.samples, self.scores_prompt, self.long_rope = table[4:].astype(bool)
        self.end_rows = np.cumsum(self.lengths, dtype=np.int32)
        self.first_rows = self.end_rows - self.lengths
        self.num_rows = int(self.lengths.sum())

        self.num_drafts = np.zeros_like(self.lengths)
        self.follows_drafts = np.zeros_like(self.samples)
        for draft in plan.drafts:
            self.num_drafts[draft.chunk] = draft.num_drafts
            self.follows_drafts[draft.chunk] = draft.follows_drafts
        self.decodes = self.lengths - self.num_drafts == 1

        # A chunk that samples does so at its last real token, and at each draft.
        self.sampled_chunks, depths = pieces(self.samples + self.num_drafts, 1)
        self.sampled_rows = (self.end_rows - 1 - self.num_drafts)[self.sampled_chunks] + depths
        self.sampled_depths = depths

    def per_row(self, column: Ints | NDArray[np.bool_]) -> Ints:
        return np.repeat(column.astype(np.int32), self.lengths)

    @property
    def sampled_positions(self) -> Ints:
        """Of the tokens that those rows choose, as planned."""
        offsets = (self.first_positions - self.first_rows)[self.sampled_chunks]
        positions: Ints = self.sampled_rows + offsets + 1
        return positions
