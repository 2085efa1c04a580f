"""Quantising a 16-bit matrix by rounding each weight to its nearest code, with no calibration."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from loramux.models.formats.quantized import ELEMENTS_AT_ONCE, WHOLE_ROW, Quantized
from loramux_kernels.operands import E2M1, FP8, FP8_MAX

Rounding = Callable[[Tensor], Quantized]

NF4 = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
"""The QLoRA paper's code: quantiles of a normal distribution."""
NF4_BLOCK = 64


def to_fp8(weight: Tensor, group_size: int = WHOLE_ROW) -> Quantized:
    codes, scales = _round(weight, group_size, FP8_MAX, lambda x: x.to(FP8))
    return Quantized(codes, scales, group_size, takes_fp8=True)


def to_integers(weight: Tensor, bits: int, group_size: int) -> Quantized:
    def encode(x: Tensor) -> Tensor:
        return x.round().to(torch.int8) if bits == 8 else (x.round() + 8).to(torch.uint8)

    codes, scales = _round(weight, group_size, 2 ** (bits - 1) - 1, encode)
    return Quantized(codes, scales, group_size)


def to_table(weight: Tensor, table: tuple[float, ...], group_size: int) -> Quantized:
    values, by_size = torch.tensor(table, device=weight.device).sort(stable=True)
    midpoints, by_size = (values[1:] + values[:-1]) / 2, by_size.to(torch.uint8)

    def encode(x: Tensor) -> Tensor:
        return by_size[torch.bucketize(x, midpoints, out_int32=True)]

    codes, scales = _round(weight, group_size, max(table), encode)
    return Quantized(codes, scales, group_size, table=table)


def to_fp4(weight: Tensor, group_size: int) -> Quantized:
    rounded = to_table(weight, E2M1, group_size)
    largest = float(rounded.scales.max()) / FP8_MAX
    scales = (rounded.scales / largest).to(FP8)
    return dataclasses.replace(rounded, scales=scales, global_scale=largest)


def to_nf4(weight: Tensor) -> Quantized:
    """bitsandbytes' own codes and scales. Its blocks run on from each row into the next."""
    flat = pad(weight.flatten(), (0, -weight.numel() % NF4_BLOCK))
    blocks = to_table(flat.view(-1, NF4_BLOCK), NF4, NF4_BLOCK)
    return from_flat_blocks(blocks.codes, blocks.scales, NF4_BLOCK, NF4, weight.shape)


def from_flat_blocks(
    codes: Tensor, scales: Tensor, block_size: int, table: tuple[float, ...], shape: tuple[int, ...]
) -> Quantized:
    """Give rows groups of their own, where a block of the flattened matrix may span two rows."""
    group_size = math.gcd(block_size, shape[1])
    scales = scales.flatten().repeat_interleave(block_size // group_size)
    return Quantized(
        codes.flatten()[: math.prod(shape)].view(shape),
        scales[: math.prod(shape) // group_size].view(shape[0], -1),
        group_size,
        table=table,
    )


def _round(
    weight: Tensor, group_size: int, largest_value: float, encode: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Codes, and float32 scales that give each group's largest weight the largest value."""
    width = weight.shape[1]
    group_size = min(group_size, width)
    codes, scales = [], []
    # On a GPU, torch divides by a plain number through its inverse, which rounds some codes apart.
    divisor = torch.full((), largest_value, dtype=torch.float32, device=weight.device)
    for rows in weight.split(max(ELEMENTS_AT_ONCE // width, 1)):
        groups = pad(rows.float(), (0, -width % group_size)).unflatten(1, (-1, group_size))
        scales.append(groups.abs().amax(2) / divisor)
        inverses = 1 / scales[-1].clamp(min=1e-37)
        codes.append(encode(groups * inverses[..., None]).flatten(1)[:, :width])
    return torch.cat(codes), torch.cat(scales)
