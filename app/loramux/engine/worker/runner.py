"""One shard's part of a step. It queues work on the device and never waits for it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loramux.engine.scheduling.plan import StepPlan, StepResult
from loramux.engine.worker.adapter_pages import AdapterPages
from loramux.engine.worker.batch_buffer import BatchBuffer, BatchShape, Chunks
from loramux.engine.worker.copies import staged, to_device, to_host
from loramux.engine.worker.graphs import StepGraphs
from loramux.engine.worker.logprobs import PendingLogprobs
from loramux.engine.worker.sampler import Sampler
from loramux.engine.worker.seats import Seats
from loramux.models.decoder import Decoder
from loramux.models.spec import EMBEDDING, HEAD
from loramux_kernels.tiles import Ints

_SCORED_ROWS_AT_ONCE = 256  # bounds the logits that prompt logprobs hold at one time


@dataclass(frozen=True)
class PendingResult:
    """A step's result on its way to the host."""

    token_ids: Tensor | None
    logprob_seats: list[int]
    logprobs: PendingLogprobs | None
    prompt_logprobs: dict[int, list[PendingLogprobs]]
    done: torch.cuda.Event | None

    def wait(self) -> StepResult:
        if self.done:
            self.done.synchronize()
        logprobs = self.logprobs.read() if self.logprobs else []
        return StepResult(
            [] if self.token_ids is None else self.token_ids.tolist(),
            dict(zip(self.logprob_seats, logprobs, strict=True)),
            {
                seat: [row for block in blocks for row in block.read()]
                for seat, blocks in self.prompt_logprobs.items()
            },
        )


@dataclass(frozen=True)
class _Forwarded:
    """A step between its forward pass and its sampling."""

    seats: Ints
    positions: Ints
    """Of the tokens to be sampled."""
    logits: Tensor | None
    prompt_logprobs: dict[int, list[PendingLogprobs]]


class Runner:
    """`forward`, then `sample`. They are apart so that a grammar can be consulted in between."""

    def __init__(
        self,
        model: Decoder,
        seats: Seats,
        adapters: AdapterPages,
        buffer: BatchBuffer,
        sampler: Sampler,
        graphs: StepGraphs | None,
    ) -> None:
        self._model = model
        self._seats = seats
        self._adapters = adapters
        self._buffer = buffer
        self._sampler = sampler
        self._graphs = graphs
        self._device = seats.token_ids.device
        self._forwarded: _Forwarded | None = None
        self.num_graph_steps = 0

    def forward(self, plan: StepPlan) -> None:
        self._seats.apply(plan)
        for admission in plan.admissions:
            self._sampler.admit(admission)
        chunks = Chunks(plan.chunks)
        hidden = self._decode(chunks, self._buffer.measure(chunks))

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
            chunks.seats[samples],
            (chunks.first_positions + chunks.lengths)[samples],
            logits,
            {
                int(chunks.seats[index]): self._score_prompt(hidden, chunks, index)
                for index in scored
            },
        )

    def sample(self, masks: Mapping[int, Ints]) -> PendingResult:
        step, self._forwarded = self._forwarded, None
        assert step is not None
        token_ids, logprobs = None, None
        logprob_seats: list[int] = []
        if step.logits is not None:
            sampled = self._sampler(step.logits, step.seats, step.positions, masks)
            token_ids = to_host(sampled)
            logprob_seats, logprobs = self._score_choices(step.logits, step.seats, sampled)
        done = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        return PendingResult(token_ids, logprob_seats, logprobs, step.prompt_logprobs, done)

    def _decode(self, chunks: Chunks, shape: BatchShape) -> Tensor:
        """Run the model up to its head; return [rows, hidden size]."""
        captured = self._graphs.find(shape) if self._graphs else None
        self._buffer.fill(chunks, captured or shape)
        embeddings = self._embed(chunks)
        if self._graphs and captured:
            self.num_graph_steps += 1
            return self._graphs.replay(embeddings, captured)
        return self._model(embeddings, self._buffer.view(shape))

    def _embed(self, chunks: Chunks) -> Tensor:
        seats = self._buffer.field("seats", chunks.num_rows)
        positions = self._buffer.field("positions", chunks.num_rows)
        tables = self._adapters.table_batch(EMBEDDING, chunks.per_row(chunks.slots))
        embeddings = self._model.embedding(self._seats.token_ids[seats, positions], tables)
        for index in np.flatnonzero(self._seats.has_embeddings[chunks.seats]).tolist():
            given = self._seats.occupants[int(chunks.seats[index])].prompt_embeddings
            assert given is not None
            given = given[chunks.first_positions[index] :][: chunks.lengths[index]]
            rows = embeddings[chunks.first_rows[index] :][: len(given)]
            rows.copy_(staged(given.float().numpy(), self._device), non_blocking=True)
        return embeddings

    def _logits(self, hidden: Tensor, row_slots: Ints) -> Tensor:
        return self._model.head(hidden, self._adapters.table_batch(HEAD, row_slots))

    def _score_choices(
        self, logits: Tensor, seats: Ints, token_ids: Tensor
    ) -> tuple[list[int], PendingLogprobs | None]:
        rows = np.flatnonzero(self._seats.top_counts[seats] >= 0)
        if not len(rows):
            return [], None
        chosen, counts = to_device(rows, self._device), self._seats.top_counts[seats[rows]].tolist()
        return seats[rows].tolist(), PendingLogprobs(
            logits[chosen], token_ids[chosen].clamp(min=0), counts
        )

    def _score_prompt(self, hidden: Tensor, chunks: Chunks, index: int) -> list[PendingLogprobs]:
        """The logprobs of the prompt tokens that one chunk's rows predict."""
        seat, first = int(chunks.seats[index]), int(chunks.first_positions[index])
        occupant = self._seats.occupants[seat]
        end = min(first + int(chunks.lengths[index]) + 1, occupant.num_prompt_tokens)
        targets = self._seats.token_ids[seat, first + 1 : end]
        blocks = []
        for start in range(0, len(targets), _SCORED_ROWS_AT_ONCE):
            token_ids = targets[start : start + _SCORED_ROWS_AT_ONCE]
            rows = hidden[chunks.first_rows[index] + start :][: len(token_ids)]
            logits = self._logits(rows, np.full(len(rows), chunks.slots[index]))
            counts = [occupant.params.prompt_logprobs or 0] * len(rows)
            blocks.append(PendingLogprobs(logits, token_ids, counts))
        return blocks
