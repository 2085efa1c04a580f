"""What a shard remembers about each running sequence."""

import numpy as np
import torch

from loramux.engine.scheduling.plan import NewSequence, StepPlan
from loramux.engine.worker.copies import staged, to_device


class BatchSlots:
    """Tokens and block tables stay on the device, so a plan carries only what changed.

    The sampler writes each new token here and the next step reads it here, so a step can be
    launched before the host has seen the tokens that it runs on.
    """

    def __init__(
        self, max_sequences: int, max_model_len: int, page_tokens: int, device: torch.device
    ) -> None:
        self._device = device
        self.token_ids = torch.zeros(
            max_sequences, max_model_len + 1, dtype=torch.int32, device=device
        )
        max_pages = -(-max_model_len // page_tokens)
        self.block_tables = torch.zeros(max_sequences, max_pages, dtype=torch.int32, device=device)
        self.occupants: dict[int, NewSequence] = {}
        self.has_embeddings = np.zeros(max_sequences, bool)
        self.top_counts = np.zeros(max_sequences, np.int32)
        """`SamplingParams.logprobs`, with -1 for None."""

    def apply(self, plan: StepPlan) -> None:
        for new in plan.new_sequences:
            batch_slot, top_count = new.batch_slot, new.params.logprobs
            self.occupants[batch_slot] = new
            self.has_embeddings[batch_slot] = new.prompt_embeddings is not None
            self.top_counts[batch_slot] = -1 if top_count is None else top_count
            token_ids = staged(np.array(new.token_ids, np.int32), self._device)
            self.token_ids[batch_slot, : len(token_ids)].copy_(token_ids, non_blocking=True)
        if plan.page_grants:
            grants = to_device(np.array(plan.page_grants, np.int64), self._device)
            self.block_tables[grants[:, 0], grants[:, 1]] = grants[:, 2].int()
