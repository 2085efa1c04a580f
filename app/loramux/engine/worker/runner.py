"""One shard's part of a step. It queues work on the device and never waits for it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loramux.engine.scheduling.plan import Draft, Guidance, StepPlan
from loramux.engine.worker.adapter_pages import AdapterPages
from loramux.engine.worker.batch_buffer import BatchBuffer, BatchShape
from loramux.engine.worker.batch_slots import BatchSlots
from loramux.engine.worker.chunks import Chunks
from loramux.engine.worker.copies import staged, to_device, to_host
from loramux.engine.worker.graphs import StepGraphs
from loramux.engine.worker.logprobs import PendingLogprobs
from loramux.engine.worker.pending import PendingResult
from loramux.engine.worker.readers import PendingVectors, Readers
from loramux.engine.worker.sampler import Draw, Sampler
from loramux.engine.worker.verifier import Verifier
from loramux.models.decoder import Decoder
from loramux.models.spec import EMBEDDING, HEAD
from loramux_kernels.tiles import Ints

_SCORED_ROWS_AT_ONCE = 256  # bounds the logits that prompt logprobs hold at one time


@dataclass(frozen=True)
class _Forwarded:
    """A step between its forward pass and its sampling."""

    chunks: Chunks
    drafts: list[Draft]
    inputs: Tensor
    """Each row's token."""
    hidden: Tensor
    logits: Tensor | None
    """Both of the sampled rows."""
    prompt_logprobs: dict[int, list[PendingLogprobs]]
    vectors: list[PendingVectors]


class Runner:
    """`forward`, then `sample`. They are apart so that a grammar can be consulted in between."""

    def __init__(
        self,
        model: Decoder,
        batch_slots: BatchSlots,
        adapters: AdapterPages,
        buffer: BatchBuffer,
        sampler: Sampler,
        verifier: Verifier,
        readers: Readers,
        graphs: StepGraphs | None,
    ) -> None:
        self._model = model
        self._batch_slots = batch_slots
        self._adapters = adapters
        self._buffer = buffer
        self._sampler = sampler
        self._verifier = verifier
        self.graphs = graphs
        self._readers = readers
        self._device = batch_slots.token_ids.device
        self._forwarded: _Forwarded | None = None

    def forward(self, plan: StepPlan) -> bool:
        """Returns whether a CUDA graph ran the step."""
        self._batch_slots.apply(plan)
        for new in plan.new_sequences:
            self._sampler.admit(new)
        chunks = Chunks(plan)
        needed = self._buffer.measure(chunks)
        captured = self.graphs.find(needed) if self.graphs else None
        self._buffer.fill(chunks, captured or needed)
        if plan.drafts:
            self._verifier.place(chunks, plan.drafts)
        places = (
            self._buffer.field(name, chunks.num_rows) for name in ("batch_slots", "positions")
        )
        inputs = self._batch_slots.token_ids[tuple(places)]
        if self.graphs and captured:
            hidden = self.graphs.replay(self._embed(inputs, chunks), captured)
        else:
            hidden = self._run_eagerly(inputs, chunks, needed)

        logits, sampled, rows = None, hidden, chunks.sampled_rows
        if len(rows):
            if len(rows) < chunks.num_rows:
                sampled = hidden.index_select(0, to_device(rows, self._device))
            logits = self._logits(sampled, chunks.slots[chunks.sampled_chunks])
        prompt_logprobs = {
            int(chunks.batch_slots[index]): self._score_prompt(hidden, chunks, index)
            for index in np.flatnonzero(chunks.scores_prompt).tolist()
        }
        self._forwarded = _Forwarded(
            chunks,
            plan.drafts,
            inputs,
            sampled,
            logits,
            prompt_logprobs,
            self._readers(hidden, chunks),
        )
        return captured is not None

    def sample(self, guidance: Guidance) -> PendingResult:
        step, self._forwarded = self._forwarded, None
        assert step is not None
        batch_slots = step.chunks.batch_slots[step.chunks.sampled_chunks]
        token_ids, logprobs, verdicts = None, None, None
        scored_rows: list[int] = []
        if step.logits is not None:
            positions, masks = _follow(guidance, step.chunks, batch_slots)
            draw = self._sampler(step.logits, batch_slots, positions, masks)
            token_ids = to_host(draw.token_ids)
            scored_rows, logprobs = self._score_choices(draw, batch_slots)
            if step.drafts:
                verdicts = self._verifier.judge(
                    step.chunks, step.drafts, step.inputs, step.hidden, draw.token_ids, positions
                )
        done = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        return PendingResult(
            batch_slots,
            token_ids,
            scored_rows,
            logprobs,
            step.prompt_logprobs,
            verdicts,
            step.vectors,
            done,
        )

    def _run_eagerly(self, token_ids: Tensor, chunks: Chunks, shape: BatchShape) -> Tensor:
        return self._model(self._embed(token_ids, chunks), self._buffer.view(shape))

    def _embed(self, token_ids: Tensor, chunks: Chunks) -> Tensor:
        tables = self._adapters.table_batch(EMBEDDING, chunks.per_row(chunks.slots))
        embeddings = self._model.embedding(token_ids, tables)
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
        self, draw: Draw, batch_slots: Ints
    ) -> tuple[list[int], PendingLogprobs | None]:
        rows = np.flatnonzero(self._batch_slots.top_counts[batch_slots] >= 0)
        if not len(rows):
            return [], None
        chosen, counts = (
            to_device(rows, self._device),
            self._batch_slots.top_counts[batch_slots[rows]],
        )
        logits = self._sampler.scored_logits(draw, chosen, batch_slots[rows])
        return rows.tolist(), self._sampler.score(
            logits, draw.token_ids[chosen].clamp(min=0), counts.tolist()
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
            blocks.append(self._sampler.score(logits, token_ids, counts))
        return blocks


def _follow(guidance: Guidance, chunks: Chunks, batch_slots: Ints) -> tuple[Ints, dict[int, Ints]]:
    """The true position that each sampled row chooses for, and the grammars' masks by row."""
    positions, masks = chunks.sampled_positions, {}
    if guidance.masks or guidance.num_skipped:
        rows = zip(batch_slots.tolist(), chunks.sampled_depths.tolist(), strict=True)
        for row, (batch_slot, depth) in enumerate(rows):
            positions[row] += guidance.num_skipped.get(batch_slot, 0)
            if depth < len(guidance.masks.get(batch_slot, ())):
                masks[row] = guidance.masks[batch_slot][depth]
    return positions, masks
