"""The few largest of a row's logits, in one pass over the vocabulary."""

import math

import torch
from torch import Tensor

_BLOCK = 64


def find_likeliest(logits: Tensor, count: int) -> Tensor:
    """Token ids [rows, count], the likeliest first. Among equal logits the lower id comes first.

    They all lie in the `count` blocks whose own largest logits are the largest.
    """
    blocks = logits.unflatten(1, (-1, math.gcd(logits.shape[1], _BLOCK)))
    _, num_blocks, width = blocks.shape
    chosen = _largest(blocks.amax(2), min(count, num_blocks)).sort().values
    first_ids: Tensor = chosen[..., None] * width
    token_ids = (first_ids + torch.arange(width, device=logits.device)).flatten(1)
    return token_ids.gather(1, _largest(logits.gather(1, token_ids), count))


def _largest(values: Tensor, count: int) -> Tensor:
    """torch's `topk` would break ties differently in batches of different sizes."""
    bits = values.float().view(torch.int32)
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long()
    keys = (ordered << 32) - torch.arange(values.shape[1], device=values.device)
    return torch.topk(keys, count).indices
