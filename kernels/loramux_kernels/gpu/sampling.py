"""Sampling without a sort, and logprobs.

The Gumbel draw ignores top-p at first. If the winner lies inside the nucleus, it is also the winner
among the nucleus. If not, neither it nor any less likely token is, so the draw repeats among the
likelier ones with the same noise. Each repeat halves the excess probability on average.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels import interface

NO_TOKEN = tl.constexpr(interface.NO_TOKEN)
FIXED_POINT = tl.constexpr(interface.FIXED_POINT)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel_noise(tokens: tl.tensor, keys_ptr: tl.tensor) -> tl.tensor:
    first_key, second_key = tl.load(keys_ptr).to(tl.uint32), tl.load(keys_ptr + 1).to(tl.uint32)
    bits = _mix(_mix(tokens.to(tl.uint32) ^ first_key) + second_key)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The winners have tiny values here, which 1 - uniform would round away; a series keeps them.
    series = uniform * (1 + uniform * (0.5 + uniform / 3))
    return -tl.log(tl.where(uniform < 0.01, series, -tl.log(1 - uniform)))


@triton.jit
def _first_largest(values: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    largest = tl.max(values)
    return largest, tl.min(tl.where(values == largest, tokens, 2**31 - 1))


@triton.jit
def _sum_in_any_order(values: tl.tensor) -> tl.tensor:
    """The order of a sum across threads depends on the type and width of the logits."""
    return tl.sum((values * FIXED_POINT).to(tl.int64)).to(tl.float32) * (1 / FIXED_POINT)


@triton.jit
def _draw_above(
    logits_ptr: tl.tensor,
    options_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    vocab_size: tl.tensor,
    largest: tl.tensor,
    pivot: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Among the allowed tokens with a logit above `pivot`: the winner, and sum(exp(score))."""
    inverse_temperature, least_logit = 1 / tl.load(options_ptr), tl.load(options_ptr + 1)
    least_score = tl.log(tl.load(options_ptr + 2))
    exp_sum = tl.zeros((BLOCK,), tl.float32)
    best = tl.full((BLOCK,), -INFINITY, tl.float32)
    best_tokens = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, vocab_size, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        logits = tl.load(logits_ptr + tokens, mask=tokens < vocab_size, other=-INFINITY)
        logits = logits.to(tl.float32)
        scores = (logits - largest) * inverse_temperature
        allowed = (logits > pivot) & (logits >= least_logit) & (scores >= least_score)
        scores = tl.where(allowed, scores, -INFINITY)
        exp_sum += tl.exp(scores)
        scores += _gumbel_noise(tokens, keys_ptr)
        best_tokens = tl.where(scores > best, tokens, best_tokens)
        best = tl.maximum(scores, best)
    _, winner = _first_largest(best, best_tokens)
    return winner, _sum_in_any_order(exp_sum)


@triton.jit
def _sample_kernel(
    logits_ptr: tl.tensor,
    options_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    out_ptr: tl.tensor,
    vocab_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * vocab_size
    options_ptr += row * 4
    keys_ptr += row * 2

    best = tl.full((BLOCK,), -INFINITY, tl.float32)
    best_tokens = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, vocab_size, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        logits = tl.load(logits_ptr + tokens, mask=tokens < vocab_size, other=-INFINITY)
        logits = logits.to(tl.float32)
        logits = tl.where(logits == logits, logits, INFINITY)  # so that a NaN is not passed over
        best_tokens = tl.where(logits > best, tokens, best_tokens)
        best = tl.maximum(logits, best)
    largest, token = _first_largest(best, best_tokens)

    if tl.abs(largest) == INFINITY:
        token = tl.full((), NO_TOKEN, tl.int32)
    elif tl.load(options_ptr) > 0:
        top_p = tl.load(options_ptr + 3)
        token, total_exp_sum = _draw_above(
            logits_ptr, options_ptr, keys_ptr, vocab_size, largest, -INFINITY, BLOCK
        )
        in_doubt = top_p < 1
        while in_doubt:
            pivot = tl.load(logits_ptr + token).to(tl.float32)
            likelier_token, likelier_exp_sum = _draw_above(
                logits_ptr, options_ptr, keys_ptr, vocab_size, largest, pivot, BLOCK
            )
            in_doubt = (pivot < largest) & (likelier_exp_sum >= top_p * total_exp_sum)
            token = tl.where(in_doubt, likelier_token, token)
    tl.store(out_ptr + row, token)


def sample(logits: Tensor, options: Tensor, noise_keys: Tensor) -> Tensor:
    num_rows, vocab_size = logits.shape
    tokens = logits.new_empty(num_rows, dtype=torch.int32)
    _sample_kernel[(num_rows,)](
        logits, options, noise_keys, tokens, vocab_size, BLOCK=4096, num_warps=16
    )
    return tokens


@triton.jit(do_not_specialize=["num_wanted"])
def _logprobs_kernel(
    logits_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    vocab_size: tl.tensor,
    num_wanted: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits_ptr += row * vocab_size
    best = tl.full((BLOCK,), -INFINITY, tl.float32)
    for start in range(0, vocab_size, BLOCK):
        logits = tl.load(logits_ptr + start + block, start + block < vocab_size, -INFINITY)
        best = tl.maximum(best, tl.where(logits == logits, logits.to(tl.float32), INFINITY))
    largest = tl.max(best)
    exp_sum = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, vocab_size, BLOCK):
        logits = tl.load(logits_ptr + start + block, start + block < vocab_size, -INFINITY)
        exp_sum += tl.exp(logits.to(tl.float32) - largest)
    log_sum = tl.log(_sum_in_any_order(exp_sum)) + 0 * largest  # NaN unless that is finite

    for start in range(0, num_wanted, BLOCK):
        places, inside = row * num_wanted + start + block, start + block < num_wanted
        wanted = tl.load(logits_ptr + tl.load(token_ids_ptr + places, inside, 0)).to(tl.float32)
        tl.store(out_ptr + places, wanted - largest - log_sum, inside)


def logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    out = torch.empty_like(token_ids, dtype=torch.float32)
    _logprobs_kernel[(len(logits),)](
        logits, token_ids, out, logits.shape[1], out.shape[1], BLOCK=4096, num_warps=16
    )
    return out
