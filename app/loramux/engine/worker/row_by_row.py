"""`deterministic` where the kernels are PyTorch's: each token of a step goes through alone.

Its CPU kernels choose their order of summing by a tensor's shape, and some round the last few
elements of a tensor differently. So only a batch that never changes gives bits that never do.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from loramux.engine.scheduling.plan import Chunk, StepPlan
from loramux.engine.worker.batch_buffer import BatchShape
from loramux.engine.worker.chunks import Chunks
from loramux.engine.worker.runner import Runner
from loramux_kernels.tiles import Ints


class RowByRowRunner(Runner):
    def _run_eagerly(self, token_ids: Tensor, chunks: Chunks, shape: BatchShape) -> Tensor:
        fields = ("slots", "batch_slots", "positions")
        places = zip(*(self._buffer.field(f, shape.num_rows).tolist() for f in fields), strict=True)
        hidden = []
        for token_id, place, long_rope in zip(
            token_ids.split(1), places, chunks.per_row(chunks.long_rope), strict=True
        ):
            alone = Chunks(StepPlan([], [], [Chunk._make((*place, 1, False, False, long_rope))]))
            own_shape = self._buffer.measure(alone)
            self._buffer.fill(alone, own_shape)
            hidden.append(super()._run_eagerly(token_id, alone, own_shape))
        return torch.cat(hidden)

    def _logits(self, hidden: Tensor, row_slots: Ints) -> Tensor:
        rows = []
        for row, slot in zip(hidden.split(1), row_slots[:, None], strict=True):
            rows.append(super()._logits(row.clone(), slot)[0])  # a copy is always aligned alike
        return pad_sequence(rows, batch_first=True, padding_value=-torch.inf)
