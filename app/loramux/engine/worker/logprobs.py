"""Logprobs, computed on the device and read on the host a step later."""

import math

import torch
from torch import Tensor

from loramux.engine.worker.copies import to_host
from loramux.engine.worker.likeliest import find_likeliest
from loramux.results import TokenLogprobs
from loramux_kernels.interface import Kernels


class PendingLogprobs:
    """The logprob of one given token in each row, and of that row's likeliest tokens."""

    def __init__(
        self, kernels: Kernels, logits: Tensor, token_ids: Tensor, top_counts: list[int]
    ) -> None:
        wanted = token_ids.long()[:, None]
        if count := min(max(top_counts), logits.shape[1]):
            wanted = torch.cat([wanted, find_likeliest(logits, count)], dim=1)
        self._token_ids = to_host(wanted)
        self._logprobs = to_host(kernels.logprobs(logits, wanted))
        self._top_counts = top_counts

    def read(self) -> list[TokenLogprobs]:
        """Call only after the step has ended."""
        columns = (self._top_counts, self._token_ids.tolist(), self._logprobs.tolist())
        rows = []
        for count, (_, *token_ids), (chosen, *logprobs) in zip(*columns, strict=True):
            pairs = zip(token_ids[:count], logprobs[:count], strict=True)
            # Tokens that belong to another row's adapter have no probability at all.
            top = {token_id: logprob for token_id, logprob in pairs if logprob > -math.inf}
            rows.append(TokenLogprobs(chosen, top))
        return rows
