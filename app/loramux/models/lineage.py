"""Telling whether one checkpoint is a quantised copy of another, whatever the two are called.

Quantisers leave the embedding alone, and pre-training or a full fine-tune changes all of it. So a
few of its numbers tell a copy from another model of the same shape. They cannot tell a model from
itself with a LoRA merged in.
"""

import math
from collections.abc import Sequence

from loramux.models.checkpoint import Checkpoint
from loramux.models.spec import EMBEDDING

_NUM_ROWS, _NUM_COLUMNS = 8, 8


def sample_embedding(checkpoint: Checkpoint) -> list[float]:
    """From the first twentieth of the vocabulary, where the common tokens are."""
    step = max(checkpoint.spec.vocab_size // (20 * _NUM_ROWS), 1)
    rows = [slice(step * number, step * number + 1) for number in range(1, _NUM_ROWS + 1)]
    parts = [checkpoint.read(EMBEDDING, rows=row, columns=slice(_NUM_COLUMNS)) for row in rows]
    return [number for part in parts for number in part.float().nan_to_num().flatten().tolist()]


def is_same_embedding(first: Sequence[float], second: Sequence[float]) -> bool:
    """To within a cast to either 16-bit type."""
    return len(first) == len(second) and all(
        math.isclose(one, other, rel_tol=2**-7, abs_tol=2**-24)
        for one, other in zip(first, second, strict=True)
    )
