"""Converting to and from FP8 (e4m3) inside a kernel.

Cards before sm_89 have no such type. They, and Triton's interpreter, are handed the same memory as
bytes, and these helpers then convert by moving bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels import operands
from loramux_kernels.gpu.card import find_card

FP8_MAX = tl.constexpr(operands.FP8_MAX)


def multiplies_fp8(device: torch.device) -> bool:
    card = find_card(device)
    return card is not None and card.capability >= (8, 9)


def portable(tensor: Tensor | None) -> Tensor | None:
    """The form in which a kernel on this device can take `tensor`, which may be FP8."""
    if tensor is None or tensor.dtype != operands.FP8 or multiplies_fp8(tensor.device):
        return tensor
    return tensor.view(torch.uint8)


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """To float16, which holds every FP8 value exactly."""
    if codes.dtype == tl.uint8:
        # float16 has one more exponent bit, so the same bits there mean 2**-8 times the value.
        bits = codes.to(tl.uint16)
        values = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
    else:
        values = codes.to(tl.float16)
    return values


@triton.jit
def to_fp8(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 `x`, no larger than FP8_MAX, to the nearest code. `dtype` is the store's."""
    if dtype == tl.uint8:
        # Scaled so that float32's exponent field is FP8's; the rest is rounding 20 bits to even.
        bits = (tl.abs(x) * 2.0**-60 * 2.0**-60).to(tl.int32, bitcast=True)
        rounded = tl.minimum((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20, 0x7F)
        codes = tl.where(x < 0, rounded | 0x80, rounded).to(tl.uint8)
    else:
        codes = x.to(dtype)
    return codes


@triton.jit
def fp8_scale(largest: tl.tensor) -> tl.tensor:
    """The scale that maps the magnitude `largest` to FP8_MAX. It is never 0."""
    return tl.maximum(largest, 1e-12) / FP8_MAX
