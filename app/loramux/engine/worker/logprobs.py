"""Logprobs, computed on the device and read on the host a step later."""

import math

from torch import Tensor

from loramux.engine.worker.copies import to_host
from loramux.results import TokenLogprobs


class PendingLogprobs:
    """The logprob of one given token in each row, and of that row's likeliest tokens."""

    def __init__(self, logits: Tensor, token_ids: Tensor, top_counts: list[int]) -> None:
        logprobs = logits.float().log_softmax(1)
        top = logprobs.topk(min(max(top_counts), logits.shape[1]))
        self._chosen = to_host(logprobs.gather(1, token_ids.long()[:, None])[:, 0])
        self._top_ids, self._top_logprobs = to_host(top.indices), to_host(top.values)
        self._top_counts = top_counts

    def read(self) -> list[TokenLogprobs]:
        """Call only after the step has ended."""
        columns = (self._chosen.tolist(), self._top_ids.tolist(), self._top_logprobs.tolist())
        rows = []
        for count, chosen, token_ids, logprobs in zip(self._top_counts, *columns, strict=True):
            pairs = zip(token_ids[:count], logprobs[:count], strict=True)
            # Tokens that belong to another row's adapter have no probability at all.
            top = {token_id: logprob for token_id, logprob in pairs if logprob > -math.inf}
            rows.append(TokenLogprobs(chosen, top))
        return rows
