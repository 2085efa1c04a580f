"""What reads the hidden states of a request that generates nothing: a score head, or pooling.

Such a request shares the prefill, the pool and the batch with those that sample. Each reader
sees every chunk of its requests, and gives one vector for each prompt that ends in the step.
"""

from collections import defaultdict
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from loramux.engine.worker.adapter_pages import AdapterPages
from loramux.engine.worker.batch_slots import BatchSlots
from loramux.engine.worker.chunks import Chunks
from loramux.engine.worker.copies import to_device, to_host
from loramux.models.blocks.parts import Parts
from loramux_kernels.tiles import RANK_BLOCK, LoraTiles, matrix_tiles


class Span(NamedTuple):
    """The rows of one chunk that count, which may be none."""

    adapter_slot: int
    batch_slot: int
    first_row: int
    end_row: int
    is_first: bool
    is_last: bool


class PendingVectors(NamedTuple):
    """On their way to the host. Each row is valid up to its width."""

    rows: Tensor
    batch_slots: list[int]
    widths: list[int]

    def read(self) -> dict[int, list[float]]:
        rows = zip(self.batch_slots, self.rows.tolist(), self.widths, strict=True)
        return {batch_slot: row[:width] for batch_slot, row, width in rows}


class VectorReader(Protocol):
    def __call__(self, hidden: Tensor, spans: list[Span]) -> PendingVectors | None:
        """`hidden` is the whole batch's. The spans are ordered by adapter slot."""


class ScoreHead:
    """logits = score · h at the last token. A paged matrix times rows is the LoRA shrink."""

    def __init__(self, parts: Parts, adapters: AdapterPages) -> None:
        self._kernels, self._entry, self._adapters = (
            parts.kernels,
            parts.layout.score_entry,
            adapters,
        )

    def __call__(self, hidden: Tensor, spans: list[Span]) -> PendingVectors | None:
        if not (ending := [span for span in spans if span.is_last]):
            return None
        adapters, max_rows = self._adapters, self._kernels.lora_tile_rows(1)
        slots = np.array([span.adapter_slot for span in ending], np.int32)
        widths = adapters.num_labels[slots].tolist()
        table = matrix_tiles(slots, np.zeros_like(slots), max(widths), max_rows)
        tiles = adapters.upload_tiles(table, max_rows)
        work = LoraTiles(tiles, tiles, -(-max(widths) // RANK_BLOCK) * RANK_BLOCK)
        last = _last_rows(hidden, ending)
        splits = self._kernels.lora_shrink(last, adapters.paged, work, self._entry, 1)
        logits = splits[:, :, 0].sum(0, dtype=torch.float32)
        return PendingVectors(to_host(logits), [span.batch_slot for span in ending], widths)


def read_last_token(hidden: Tensor, spans: list[Span]) -> PendingVectors | None:
    ending = [span for span in spans if span.is_last]
    return _unit_vectors(_last_rows(hidden, ending), ending) if ending else None


class Mean:
    """A sum will do, since the result is normalised. It waits here for the next chunk."""

    def __init__(self) -> None:
        self._sums: dict[int, Tensor] = {}  # by batch slot

    def __call__(self, hidden: Tensor, spans: list[Span]) -> PendingVectors | None:
        for span in spans:
            total = hidden[span.first_row : span.end_row].sum(0, dtype=torch.float32)
            self._sums[span.batch_slot] = (
                total if span.is_first else total + self._sums[span.batch_slot]
            )
        if not (ending := [span for span in spans if span.is_last]):
            return None
        sums = torch.stack([self._sums.pop(span.batch_slot) for span in ending])
        return _unit_vectors(sums, ending)


class Readers:
    def __init__(self, parts: Parts, batch_slots: BatchSlots, adapters: AdapterPages) -> None:
        self._batch_slots = batch_slots
        self._readers: dict[str, VectorReader] = {  # by `Readout.kind`
            "score": ScoreHead(parts, adapters),
            "lasttoken": read_last_token,
            "mean": Mean(),
        }

    def __call__(self, hidden: Tensor, chunks: Chunks) -> list[PendingVectors]:
        spans = defaultdict(list)
        for index in np.flatnonzero(self._batch_slots.has_readout[chunks.batch_slots]).tolist():
            occupant = self._batch_slots.occupants[int(chunks.batch_slots[index])]
            assert occupant.readout is not None
            first, length = int(chunks.first_positions[index]), int(chunks.lengths[index])
            num_skipped = min(max(occupant.readout.first_position - first, 0), length)
            spans[occupant.readout.kind].append(
                Span(
                    adapter_slot=int(chunks.slots[index]),
                    batch_slot=occupant.batch_slot,
                    first_row=int(chunks.first_rows[index]) + num_skipped,
                    end_row=int(chunks.end_rows[index]),
                    is_first=first == 0,
                    is_last=first + length == occupant.num_prompt_tokens,
                )
            )
        results = (self._readers[kind](hidden, own) for kind, own in spans.items())
        return [each for each in results if each is not None]


def _last_rows(hidden: Tensor, spans: list[Span]) -> Tensor:
    rows = np.array([span.end_row - 1 for span in spans], np.int32)
    return hidden.index_select(0, to_device(rows, hidden.device))


def _unit_vectors(vectors: Tensor, spans: list[Span]) -> PendingVectors:
    unit = to_host(functional.normalize(vectors.float()))
    return PendingVectors(unit, [span.batch_slot for span in spans], [unit.shape[1]] * len(spans))
