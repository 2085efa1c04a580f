"""The reference sampler. It sorts where the kernel rejects, and draws the same token."""

import torch
from torch import Tensor

from loramux_kernels.interface import FIXED_POINT, NO_TOKEN

_LOW_32_BITS = 0xFFFFFFFF


def _mix(bits: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on the low half of int64 values."""
    bits = bits & _LOW_32_BITS
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & _LOW_32_BITS
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & _LOW_32_BITS
    return bits ^ (bits >> 16)


def _gumbel_noise(noise_keys: Tensor, vocab_size: int) -> Tensor:
    tokens = torch.arange(vocab_size, device=noise_keys.device)
    bits = _mix(_mix(tokens ^ noise_keys[:, :1]) + noise_keys[:, 1:])
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def sample(logits: Tensor, options: Tensor, noise_keys: Tensor) -> Tensor:
    largest, tokens = logits.float().max(dim=1)
    drawn = (options[:, 0] > 0) & largest.isfinite()
    if drawn.any():
        tokens[drawn] = _draw(logits[drawn].float(), options[drawn], noise_keys[drawn])
    return torch.where(largest.isfinite(), tokens, NO_TOKEN).int()


def logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return logits.float().log_softmax(1).gather(1, token_ids)


def _draw(logits: Tensor, options: Tensor, noise_keys: Tensor) -> Tensor:
    scores, floors = score_and_cut(logits, options, has_top_p=bool((options[:, 3] < 1).any()))
    scores = scores.masked_fill(scores < floors, -torch.inf)
    return (scores + _gumbel_noise(noise_keys, logits.shape[1])).argmax(1)


def score_and_cut(logits: Tensor, options: Tensor, has_top_p: bool) -> tuple[Tensor, Tensor]:
    """The logits at their temperature, less the largest, and each row's lowest to be drawn."""
    temperature, least_logit, min_p, top_p = options.split(1, dim=1)
    scores: Tensor = (logits - logits.amax(1, keepdim=True)) / temperature
    is_cut = (logits < least_logit) | (scores < min_p.log())
    floors = scores.masked_fill(is_cut, 0).amin(1, keepdim=True)
    if has_top_p:
        ordered = scores.masked_fill(is_cut, -torch.inf).sort(dim=1, descending=True).values
        sums = (ordered.exp() * FIXED_POINT).long().cumsum(1)
        last_kept = (sums[:, :-1] < top_p * sums[:, -1:]).sum(1, keepdim=True)
        floors = torch.where(top_p < 1, ordered.gather(1, last_kept).maximum(floors), floors)
    return scores, floors
