"""Ways to run batches padded as for a CUDA graph, where the engine itself would use no graph."""

import threading

import torch

from loramux.engine.worker import shard
from loramux.engine.worker.batch_buffer import BatchShape
from loramux.models.parallel import TensorParallel
from loramux_kernels import reference
from loramux_kernels.tiles import FIRST_ROW, NUM_ROWS

PADDING_ROWS = 3


class _Padded:
    """Takes the graphs' place."""

    def __init__(self, model, buffer):
        self._model, self._buffer = model, buffer

    def find(self, needed):
        num_rows = min(needed.num_rows + PADDING_ROWS, len(self._buffer.field("slots", 10**6)))
        return BatchShape(num_rows, True, max(needed.max_lora_rank, 64), needed.has_vectors)

    def replay(self, embeddings, shape):
        padding = embeddings.new_empty(shape.num_rows - len(embeddings), embeddings.shape[1])
        padded = torch.cat([embeddings, padding])
        return self._model(padded, self._buffer.view(shape))[: len(embeddings)]


def pad_as_graphs_do(monkeypatch):
    runner = shard.Runner

    def build(model, batch_slots, adapters, buffer, sampler, verifier, readers, _):
        return runner(
            model, batch_slots, adapters, buffer, sampler, verifier, readers, _Padded(model, buffer)
        )

    monkeypatch.setattr(shard, "Runner", build)


def fill_scratch(monkeypatch, with_nan):
    """Whatever is allocated and not written holds NaN, or else a value of each shard's own."""
    values = {}

    def spoil(tensor):
        if not tensor.is_floating_point() or not tensor.dim():
            return tensor
        if with_nan:
            return tensor.fill_(torch.nan)
        sign = values.setdefault(threading.get_ident(), (-1) ** len(values))
        return tensor.copy_(sign * torch.linspace(-9, 9, tensor.shape[-1], device=tensor.device))

    def spoiling(allocate):
        return lambda *arguments, **options: spoil(allocate(*arguments, **options))

    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, spoiling(getattr(owner, name)))
    expand = reference.lora_expand

    def expand_like_triton(a_output, adapters, tiles, *rest):
        """The reference zeroes the rows that no tile covers."""
        delta, table = expand(a_output, adapters, tiles, *rest), tiles.expand.used()
        spoil(delta[int((table[:, FIRST_ROW] + table[:, NUM_ROWS]).max()) :])
        return delta

    monkeypatch.setattr(reference, "lora_expand", expand_like_triton)


def capture_two_shards_in_one_graph(monkeypatch):
    """Real graphs for two shards that are threads on one GPU, where NCCL refuses to run.

    Both record into one graph on one stream, so a collective is only a sum of two tensors.
    """
    barrier, local, shared = threading.Barrier(2, timeout=60), threading.local(), {}
    real_graph, real_gather = torch.cuda.CUDAGraph, TensorParallel.all_gather

    def on_shard_0(action):
        barrier.wait()
        if local.tp_rank == 0:
            action()
        barrier.wait()

    class JointGraph:
        def capture_begin(self, memory, **_):
            def begin():
                self.graph, shared["stream"] = real_graph(), torch.cuda.current_stream()
                self.graph.capture_begin(memory, capture_error_mode="relaxed")

            on_shard_0(begin)
            self.own_stream, local.is_capturing = torch.cuda.current_stream(), True
            torch.cuda.set_stream(shared["stream"])

        def capture_end(self):
            on_shard_0(lambda: self.graph.capture_end())
            torch.cuda.set_stream(self.own_stream)
            local.is_capturing = False

        def replay(self):
            on_shard_0(lambda: self.graph.replay())

    def all_gather(parallel, x):
        local.tp_rank = parallel.tp_rank
        if not getattr(local, "is_capturing", False):
            return real_gather(parallel, x)
        shared[parallel.tp_rank] = x
        barrier.wait()
        gathered = torch.stack([shared[0], shared[1]])
        barrier.wait()
        return gathered

    monkeypatch.setattr(torch.cuda, "CUDAGraph", JointGraph)
    monkeypatch.setattr(TensorParallel, "all_gather", all_gather)
    monkeypatch.setattr(TensorParallel, "all_reduce", lambda p, x: x.copy_(all_gather(p, x).sum(0)))
    monkeypatch.setattr(TensorParallel, "capturable", property(lambda _: True, lambda *_: None))
