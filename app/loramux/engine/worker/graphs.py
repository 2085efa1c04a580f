"""The decoder's layers as CUDA graphs: one for each shape of batch, whatever its adapters."""

import bisect
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from loramux.adapters.weights import MAX_LORA_RANK
from loramux.engine.worker.batch_buffer import BatchShape

# Row counts up to each bound are rounded up to its step. Below 256 rows a step is bound by reading
# the weights, so padding is nearly free. Above, cuBLAS is best at multiples of 128: on an H100, the
# layers of an 8B Llama took 11.7, 15.4, 11.5 and 11.4 ms at 416, 448, 480 and 512 rows.
_ROW_STEPS = ((8, 4), (64, 16), (256, 32), (384, 64), (2048, 128))


def _row_counts(limit: int) -> list[int]:
    counts = {1, 2, limit}
    for bound, step in _ROW_STEPS:
        counts.update(range(step, bound + 1, step))
    return sorted(count for count in counts if count <= limit)


def _doublings(limit: int) -> list[int]:
    return sorted({min(2**power, limit) for power in range(limit.bit_length() + 1)})


def plan_shapes(
    max_sequences: int, max_batch_tokens: int, shards_lora: bool
) -> Iterator[BatchShape]:
    """The shapes to capture. Rarer kinds of batch get fewer sizes, to keep start-up short."""
    max_rows = min(max_batch_tokens, _ROW_STEPS[-1][0])
    # Kernels read ranks from the device, but a collective on A @ x is recorded with its size.
    common_ranks, rare_ranks = (
        ((16,), (64, MAX_LORA_RANK)) if shards_lora else ((MAX_LORA_RANK,), ())
    )
    for has_prefill, limit in ((False, min(max_sequences, max_rows)), (True, max_rows)):
        for num_rows in _row_counts(limit):
            if not has_prefill or num_rows >= min(16, limit):
                for lora_rank in (0, *common_ranks):
                    yield BatchShape(num_rows, has_prefill, lora_rank, has_vectors=False)
    for num_rows in _doublings(max_rows):
        for lora_rank in rare_ranks:
            yield BatchShape(num_rows, True, lora_rank, has_vectors=False)
        yield BatchShape(num_rows, True, MAX_LORA_RANK, has_vectors=True)


class StepGraphs:
    """Replays `run`, which maps embeddings to final hidden states for a shape's batch."""

    def __init__(
        self, run: Callable[[Tensor, BatchShape], Tensor], hidden: Tensor, shapes: list[BatchShape]
    ) -> None:
        """`hidden` is [most rows, hidden size]: every graph's input and output."""
        self._run, self._hidden = run, hidden
        self._shapes = sorted(shapes, key=lambda s: (s.num_rows, s.max_lora_rank, s.has_prefill))
        self._graphs: dict[BatchShape, torch.cuda.CUDAGraph] = {}
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        # The largest first, so that the others fit in the memory that it leaves behind.
        for shape in reversed(self._shapes):
            with torch.cuda.stream(self._stream):
                self._run_in_place(shape)  # compiles kernels and lets cuBLAS set itself up
            self._stream.synchronize()
            self._record(shape)

    def forget(self) -> None:
        """The addresses that they hold are about to change. Each is recorded anew when needed."""
        self._graphs.clear()
        self._memory = torch.cuda.graph_pool_handle()

    def reserve_memory(self) -> None:
        """After `forget`: record the largest."""
        self._record(self._shapes[-1])

    def find(self, needed: BatchShape) -> BatchShape | None:
        """The smallest captured shape that can run `needed` without paying for what it lacks."""
        start = bisect.bisect_left(self._shapes, needed.num_rows, key=lambda shape: shape.num_rows)
        for shape in self._shapes[start:]:
            if (
                shape.has_prefill >= needed.has_prefill
                and shape.max_lora_rank >= needed.max_lora_rank
                and shape.has_vectors == needed.has_vectors
            ):
                return shape
        return None

    def replay(self, embeddings: Tensor, shape: BatchShape) -> Tensor:
        """The result is valid until the next replay."""
        rows = self._hidden[: len(embeddings)]
        rows.copy_(embeddings)
        (self._graphs.get(shape) or self._record(shape)).replay()
        return rows

    def _record(self, shape: BatchShape) -> torch.cuda.CUDAGraph:
        """Recording runs nothing, so it may happen in the middle of a step."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            torch.cuda.current_blas_handle()  # each thread's own, which cannot be made in a capture
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                self._run_in_place(shape)
            finally:
                graph.capture_end()
        self._graphs[shape] = graph
        return graph

    def _run_in_place(self, shape: BatchShape) -> None:
        rows = self._hidden[: shape.num_rows]
        rows.copy_(self._run(rows, shape))
