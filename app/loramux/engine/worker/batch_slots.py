"""What a shard remembers about each running sequence."""

import numpy as np
import torch

from loramux.engine.scheduling.plan import NewSequence, StepPlan
from loramux.engine.worker.chunks import Chunks
from loramux.engine.worker.copies import staged, to_device
from loramux.models.layout import MAX_MEDUSA_HEADS
from loramux.models.pages import PAGE_TOKENS, CacheShape
from loramux_kernels.tiles import Ints


class BatchSlots:
    """Tokens and block tables stay on the device, so a plan carries only what changed.

    The sampler writes each new token here and the next step reads it here, so a step can be
    launched before the host has seen the tokens that it runs on.
    """

    def __init__(
        self, max_sequences: int, max_model_len: int, cache: CacheShape, device: torch.device
    ) -> None:
        self._device = device
        width = max_model_len + 1 + MAX_MEDUSA_HEADS  # heads guess past the end too
        self.token_ids = torch.zeros(max_sequences, width, dtype=torch.int32, device=device)
        num_tables = cache.pages_per_block + bool(cache.state_pages)
        max_pages = max(-(-max_model_len // PAGE_TOKENS), cache.state_pages)
        self.block_tables = self.token_ids.new_zeros(num_tables, max_sequences, max_pages)
        self._first_table = np.zeros((max_sequences, max_pages), np.int32)  # a copy on the host
        self.occupants: dict[int, NewSequence] = {}
        self.has_embeddings = np.zeros(max_sequences, bool)
        self.has_readout = np.zeros(max_sequences, bool)
        self.top_counts = np.zeros(max_sequences, np.int32)
        """`SamplingParams.logprobs`, with -1 for None."""

    def apply(self, plan: StepPlan) -> None:
        for new in plan.new_sequences:
            batch_slot, top_count = new.batch_slot, new.params.logprobs
            self.occupants[batch_slot] = new
            self.has_embeddings[batch_slot] = new.prompt_embeddings is not None
            self.has_readout[batch_slot] = new.readout is not None
            self.top_counts[batch_slot] = -1 if top_count is None else top_count
            token_ids = staged(np.array(new.token_ids, np.int32), self._device)
            self.token_ids[batch_slot, : len(token_ids)].copy_(token_ids, non_blocking=True)
        if plan.page_grants:
            grants = np.array(plan.page_grants, np.int64)
            tables, batch_slots, page_indices, pages = to_device(grants, self._device).unbind(1)
            self.block_tables[tables, batch_slots, page_indices] = pages.int()
            first = grants[grants[:, 0] == 0]
            self._first_table[first[:, 1], first[:, 2]] = first[:, 3]

    def count_common_keys(self, chunks: Chunks) -> Ints | None:
        """For each row, the keys in pages that it shares with the row before, if both just decode.

        None if no row has any.
        """
        is_plain = (chunks.lengths == 1) & ~chunks.follows_drafts
        begins_alike = np.diff(self._first_table[chunks.batch_slots, 0]) == 0
        later = np.flatnonzero(is_plain[:-1] & is_plain[1:] & begins_alike) + 1
        if not len(later):
            return None
        pairs = np.stack([later - 1, later])
        num_pages = chunks.first_positions[pairs].min(0) // PAGE_TOKENS  # past these, stale ones
        ours, theirs = self._first_table[chunks.batch_slots[pairs], : num_pages.max()]
        num_equal = np.logical_and.accumulate(ours == theirs, axis=1).sum(1)
        common = np.zeros(chunks.num_rows, np.int32)
        common[chunks.first_rows[later]] = np.minimum(num_equal, num_pages) * PAGE_TOKENS
        return common
