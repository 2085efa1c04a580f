"""One shard's part of a step. It queues work on the device and never waits for it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loramux.engine.scheduling.plan import StepPlan, StepResult
from loramux.engine.worker.adapter_pages import AdapterPages
from loramux.engine.worker.batch_buffer import BatchBuffer, Chunks
from loramux.engine.worker.batch_slots import BatchSlots
from loramux.engine.worker.copies import staged, to_device, to_host
from loramux.engine.worker.graphs import StepGraphs
from loramux.engine.worker.logprobs import PendingLogprobs
from loramux.engine.worker.sampler import Sampler
from loramux.models.decoder import Decoder
from loramux.models.spec import EMBEDDING, HEAD
from loramux_kernels.tiles import Ints

_SCORED_ROWS_AT_ONCE = 256  # bounds the logits that prompt logprobs hold at one time


@dataclass(frozen=True)
class PendingResult:
    """A step's result on its way to the host."""

    token_ids: Tensor | None
    logprob_batch_slots: list[int]
    logprobs: PendingLogprobs | None
    prompt_logprobs: dict[int, list[PendingLogprobs]]
    done: torch.cuda.Event | None

    def wait(self) -> StepResult:
        if self.done:
            self.done.synchronize()
        logprobs = self.logprobs.read() if self.logprobs else []
        return StepResult(
            [] if self.token_ids is None else self.token_ids.tolist(),
            dict(zip(self.logprob_batch_slots, logprobs, strict=True)),
            {
                batch_slot: [row for block in blocks for row in block.read()]
                for batch_slot, blocks in self.prompt_logprobs.items()
            },
        )


@dataclass(frozen=True)
class _Forwarded:
    """A step between its forward pass and its sampling."""

    batch_slots: Ints
    positions: Ints
    """Of the tokens to be sampled."""
    logits: Tensor | None
    prompt_logprobs: dict[int, list[PendingLogprobs]]


class Runner:
    """`forward`, then `sample`. They are apart so that a grammar can be consulted in between."""

    def __init__(
        self,
        model: Decoder,
        batch_slots: BatchSlots,
        adapters: AdapterPages,
        buffer: BatchBuffer,
        sampler: Sampler,
        graphs: StepGraphs | None,
    ) -> None:
        self._model = model
        self._batch_slots = batch_slots
        self._adapters = adapters
        self._buffer = buffer
        self._sampler = sampler
        self._graphs = graphs
        self._device = batch_slots.token_ids.device
        self._forwarded: _Forwarded | None = None

    def forward(self, plan: StepPlan) -> bool:
        """Returns whether a CUDA graph ran the step."""
        self._batch_slots.apply(plan)
        for new in plan.new_sequences:
            self._sampler.admit(new)
        chunks = Chunks(plan.chunks)
        needed = self._buffer.measure(chunks)
        captured = self._graphs.find(needed) if self._graphs else None
        self._buffer.fill(chunks, captured or needed)
        if self._graphs and captured:
            hidden = self._graphs.replay(self._embed(chunks), captured)
        else:
            hidden = self._model(self._embed(chunks), self._buffer.view(needed))

        logits, samples = None, chunks.samples
        if samples.any():
            last_rows = hidden
            if samples.sum() < chunks.num_rows:
                last_rows = hidden.index_select(
                    0, to_device(chunks.end_rows[samples] - 1, self._device)
                )
            logits = self._logits(last_rows, chunks.slots[samples])
        scored = np.flatnonzero(chunks.scores_prompt).tolist()
        self._forwarded = _Forwarded(
            chunks.batch_slots[samples],
            (chunks.first_positions + chunks.lengths)[samples],
            logits,
            {
                int(chunks.batch_slots[index]): self._score_prompt(hidden, chunks, index)
                for index in scored
            },
        )
        return captured is not None

    def sample(self, masks: Mapping[int, Ints]) -> PendingResult:
        step, self._forwarded = self._forwarded, None
        assert step is not None
        token_ids, logprobs = None, None
        logprob_batch_slots: list[int] = []
        if step.logits is not None:
            sampled = self._sampler(step.logits, step.batch_slots, step.positions, masks)
            token_ids = to_host(sampled)
            logprob_batch_slots, logprobs = self._score_choices(
                step.logits, step.batch_slots, sampled
            )
        done = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        return PendingResult(token_ids, logprob_batch_slots, logprobs, step.prompt_logprobs, done)

    def _embed(self, chunks: Chunks) -> Tensor:
        batch_slots = self._buffer.field("batch_slots", chunks.num_rows)
        positions = self._buffer.field("positions", chunks.num_rows)
        tables = self._adapters.table_batch(EMBEDDING, chunks.per_row(chunks.slots))
        embeddings = self._model.embedding(
            self._batch_slots.token_ids[batch_slots, positions], tables
        )
        for index in np.flatnonzero(self._batch_slots.has_embeddings[chunks.batch_slots]).tolist():
            given = self._batch_slots.occupants[int(chunks.batch_slots[index])].prompt_embeddings
            assert given is not None
            given = given[chunks.first_positions[index] :][: chunks.lengths[index]]
            rows = embeddings[chunks.first_rows[index] :][: len(given)]
            rows.copy_(staged(given.float().numpy(), self._device), non_blocking=True)
        return embeddings

    def _logits(self, hidden: Tensor, row_slots: Ints) -> Tensor:
        return self._model.head(hidden, self._adapters.table_batch(HEAD, row_slots))

    def _score_choices(
        self, logits: Tensor, batch_slots: Ints, token_ids: Tensor
    ) -> tuple[list[int], PendingLogprobs | None]:
        rows = np.flatnonzero(self._batch_slots.top_counts[batch_slots] >= 0)
        if not len(rows):
            return [], None
        chosen, counts = (
            to_device(rows, self._device),
            self._batch_slots.top_counts[batch_slots[rows]].tolist(),
        )
        return batch_slots[rows].tolist(), PendingLogprobs(
            logits[chosen], token_ids[chosen].clamp(min=0), counts
        )

    def _score_prompt(self, hidden: Tensor, chunks: Chunks, index: int) -> list[PendingLogprobs]:
        """The logprobs of the prompt tokens that one chunk's rows predict."""
        batch_slot, first = int(chunks.batch_slots[index]), int(chunks.first_positions[index])
        occupant = self._batch_slots.occupants[batch_slot]
        end = min(first + int(chunks.lengths[index]) + 1, occupant.num_prompt_tokens)
        targets = self._batch_slots.token_ids[batch_slot, first + 1 : end]
        blocks = []
        for start in range(0, len(targets), _SCORED_ROWS_AT_ONCE):
            token_ids = targets[start : start + _SCORED_ROWS_AT_ONCE]
            rows = hidden[chunks.first_rows[index] + start :][: len(token_ids)]
            logits = self._logits(rows, np.full(len(rows), chunks.slots[index]))
            counts = [occupant.params.prompt_logprobs or 0] * len(rows)
            blocks.append(PendingLogprobs(logits, token_ids, counts))
        return blocks
