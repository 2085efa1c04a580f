"""A step's result on its way to the host."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loramux.engine.scheduling.plan import StepResult, Verdict
from loramux.engine.worker.logprobs import PendingLogprobs
from loramux.engine.worker.readers import PendingVectors
from loramux.engine.worker.verifier import PendingVerdicts
from loramux_kernels.tiles import Ints


@dataclass(frozen=True)
class PendingResult:
    batch_slots: Ints
    token_ids: Tensor | None
    """Both have an entry for each sampled row."""
    scored_rows: list[int]
    logprobs: PendingLogprobs | None
    prompt_logprobs: dict[int, list[PendingLogprobs]]
    verdicts: PendingVerdicts | None
    vectors: list[PendingVectors]
    done: torch.cuda.Event | None

    def wait(self) -> StepResult:
        if self.done:
            self.done.synchronize()
        token_ids = [] if self.token_ids is None else self.token_ids.tolist()
        scores = dict(
            zip(self.scored_rows, self.logprobs.read() if self.logprobs else [], strict=True)
        )
        first_rows = np.flatnonzero(np.diff(self.batch_slots, prepend=-1))
        rows = dict(zip(self.batch_slots[first_rows].tolist(), first_rows.tolist(), strict=True))
        verdicts = {}
        if judged := self.verdicts:
            for batch_slot, count in zip(
                judged.batch_slots, judged.num_accepted.tolist(), strict=True
            ):
                accepted = range(rows[batch_slot], rows[batch_slot] + count)
                verdicts[batch_slot] = Verdict(
                    [(token_ids[i], scores.get(i)) for i in accepted], []
                )
                rows[batch_slot] += count
            guesses = [] if judged.guesses is None else judged.guesses.tolist()
            for batch_slot, guess in zip(judged.guess_owners, guesses, strict=True):
                verdicts[batch_slot].guesses.append(guess)
        return StepResult(
            [token_ids[row] for row in rows.values()],
            {batch_slot: scores[row] for batch_slot, row in rows.items() if row in scores},
            {
                batch_slot: [row for block in blocks for row in block.read()]
                for batch_slot, blocks in self.prompt_logprobs.items()
            },
            verdicts,
            {slot: vector for each in self.vectors for slot, vector in each.read().items()},
        )
