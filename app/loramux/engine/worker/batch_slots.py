"""What a shard remembers about each running sequence."""

import numpy as np
import torch

from loramux.engine.scheduling.plan import NewSequence, StepPlan
from loramux.engine.worker.copies import staged, to_device
from loramux.models.layout import MAX_MEDUSA_HEADS
from loramux.models.pages import PAGE_TOKENS, CacheShape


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
            grants = to_device(np.array(plan.page_grants, np.int64), self._device)
            tables, batch_slots, page_indices, pages = grants.unbind(1)
            self.block_tables[tables, batch_slots, page_indices] = pages.int()
