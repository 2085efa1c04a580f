"""DoRA's arithmetic. Each output is multiplied by `magnitude / norm of its row of (W + s BA)`."""

from collections.abc import Callable

import torch
from torch import Tensor

from loramux.adapters.weights import LowRank

ZERO_ROW = "has a row of norm zero, by which DoRA would divide"
REMEDY = "Train this module without DoRA"

_BLOCK_ELEMENTS = 2**24  # how much of a base weight is held in float32 at once


def squared_row_norms(read_rows: Callable[[int, int], Tensor], delta: LowRank) -> Tensor:
    """For the W whose rows `read_rows(start, stop)` gives, on their device. No sum is formed:

        |w + s bA|² = |w|² + 2 s b·(A w) + s² b (A Aᵀ) bᵀ

    Given some columns of W and of A, the result is their term of the whole.
    """
    device, height = read_rows(0, 1).device, len(delta.b)
    a, scaled_b = delta.a.to(device).float(), delta.b.to(device).float() * delta.scale
    squares = ((scaled_b @ (a @ a.T)) * scaled_b).sum(1)
    step = max(1, _BLOCK_ELEMENTS // a.shape[1])
    for start in range(0, height, step):
        rows = slice(start, min(start + step, height))
        block = read_rows(rows.start, rows.stop).to(torch.float32)
        squares[rows] += block.square().sum(1) + 2 * ((block @ a.T) * scaled_b[rows]).sum(1)
    return squares.cpu()
