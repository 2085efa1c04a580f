"""What a shard remembers about each running sequence."""

import numpy as np
import torch

from loramux.engine.scheduling.plan import Admission, StepPlan
from loramux.engine.worker.copies import staged, to_device


class Seats:
    """Tokens and page tables stay on the device, so a plan carries only what changed.

    The sampler writes each new token here and the next step reads it here, so a step can be
    launched before the host has seen the tokens that it runs on.
    """

    def __init__(
        self, num_seats: int, max_model_len: int, page_tokens: int, device: torch.device
    ) -> None:
        self._device = device
        self.token_ids = torch.zeros(num_seats, max_model_len + 1, dtype=torch.int32, device=device)
        max_pages = -(-max_model_len // page_tokens)
        self.page_tables = torch.zeros(num_seats, max_pages, dtype=torch.int32, device=device)
        self.occupants: dict[int, Admission] = {}
        self.has_embeddings = np.zeros(num_seats, bool)
        self.top_counts = np.zeros(num_seats, np.int32)
        """`SamplingParams.logprobs`, with -1 for None."""

    def apply(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            seat, top_count = admission.seat, admission.params.logprobs
            self.occupants[seat] = admission
            self.has_embeddings[seat] = admission.prompt_embeddings is not None
            self.top_counts[seat] = -1 if top_count is None else top_count
            token_ids = staged(np.array(admission.token_ids, np.int32), self._device)
            self.token_ids[seat, : len(token_ids)].copy_(token_ids, non_blocking=True)
        if plan.page_grants:
            grants = to_device(np.array(plan.page_grants, np.int64), self._device)
            self.page_tables[grants[:, 0], grants[:, 1]] = grants[:, 2].int()
