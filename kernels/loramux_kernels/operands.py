"""What goes into a matrix product and what comes out: activations, quantised weights, results."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP8_HEADROOM = 2.0**16
"""An unscaled product of FP8 codes is kept this many times smaller, so that float16 holds it."""
NIBBLE_BLOCK = 128
"""Byte i of each block of this many 4-bit codes holds input i below and input i + 64 above."""
MIN_GROUP_SIZE = 16
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
"""The values of the 4-bit float of NVFP4 and MXFP4."""


class Activations(NamedTuple):
    """The input of a product, [rows, width]. An FP8 product reads `codes`, and LoRA `values`."""

    values: Tensor
    codes: Tensor | None = None
    """`values / scales`, rounded to FP8."""
    scales: Tensor | None = None
    """[rows] float32: each row's largest magnitude over `FP8_MAX`."""


class Product(NamedTuple):
    """A linear layer's result, with its last steps left undone:

        sum over splits(base) * FP8_HEADROOM * row_scales * column_scales + bias + delta

    The kernel that reads it next does them as it loads, which saves a pass over memory for each.
    Without scales there is no headroom.
    """

    base: Tensor
    """[rows, width], or after a split-K product [rows, splits, width]."""
    delta: Tensor | None = None
    """LoRA's term, [rows, width]."""
    bias: Tensor | None = None
    row_scales: Tensor | None = None
    column_scales: Tensor | None = None
    bias_rows: Tensor | None = None
    """[rows]. With these, `bias` is [experts, width], and they name each row's."""


class RmsNorm(NamedTuple):
    """x / sqrt(mean(x²) + eps) * (offset + weight)"""

    weight: Tensor
    """[width], or [rows, width] if the rows' adapters differ in it."""
    eps: float
    offset: float = 0.0
    """Added in float32, since 16 bits near 1 would lose most of what was trained."""


class Branch(NamedTuple):
    """A block's result, and how it joins the residual stream:

    residual = stream_scale * (residual + scale * norm(product))
    """

    product: Product
    scale: float = 1.0
    norm: RmsNorm | None = None
    stream_scale: float = 1.0


class Activation(NamedTuple):
    """How a gate acts on the values beside it: function(gate) * values."""

    function: Literal["silu", "gelu_tanh", "sigmoid"] = "silu"
    sharpness: float = 1.0
    """For SiLU, which is x * sigmoid(sharpness * x)."""
    limit: float = 0.0
    """If not 0: function(min(gate, limit)) * (clamp(values, -limit, limit) + 1), as in gpt-oss."""


SILU, GELU_TANH, SIGMOID = Activation("silu"), Activation("gelu_tanh"), Activation("sigmoid")


@dataclass(frozen=True)
class QuantizedWeight:
    """Every quantised checkpoint format becomes this one on the device:

        W[n, k] = (value(codes[n, k]) - zeros[g, s]) * scales[g, s] * row_scales[n]

    where g = k // group_size and s = n // rows_per_scale. Whatever is None drops out. The experts
    of a layer are one weight, whose tensors all have a leading dimension more.
    """

    codes: Tensor
    """FP8 or int8 [outputs, inputs]; or for 4 bits uint8, in whole blocks of `NIBBLE_BLOCK`."""
    num_inputs: int
    group_size: int
    """A power of two from `MIN_GROUP_SIZE` up, or a multiple of `NIBBLE_BLOCK`."""
    scales: Tensor | None = None
    """[groups, outputs / rows_per_scale], of any float type."""
    zeros: Tensor | None = None
    """int8, shaped like `scales`."""
    row_scales: Tensor | None = None
    """[outputs] float32"""
    table: tuple[float, ...] | None = None
    """The values of the 16 codes, for NF4 and FP4. Without it, a 4-bit code c stands for c - 8."""

    @property
    def num_outputs(self) -> int:
        return self.codes.shape[-2]

    @property
    def rows_per_scale(self) -> int:
        return 1 if self.scales is None else self.num_outputs // self.scales.shape[-1]

    @property
    def is_4_bit(self) -> bool:
        return self.codes.dtype == torch.uint8

    def rows(self, start: int, stop: int) -> "QuantizedWeight":
        """Outputs from a multiple of `rows_per_scale`, to `stop` or past. Not for experts."""
        columns = slice(start // self.rows_per_scale, -(-stop // self.rows_per_scale))
        rows = slice(start, columns.stop * self.rows_per_scale)
        scales, zeros = (None if t is None else t[:, columns] for t in (self.scales, self.zeros))
        row_scales = None if self.row_scales is None else self.row_scales[rows]
        return QuantizedWeight(
            self.codes[rows],
            self.num_inputs,
            self.group_size,
            scales,
            zeros,
            row_scales,
            self.table,
        )

    def expert(self, index: int) -> "QuantizedWeight":
        def pick(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor[index]

        scales = pick(self.scales), pick(self.zeros), pick(self.row_scales)
        return QuantizedWeight(
            self.codes[index], self.num_inputs, self.group_size, *scales, self.table
        )


def pack_nibbles(codes: Tensor) -> Tensor:
    """From uint8 [outputs, inputs], one code to a byte, to `QuantizedWeight.codes`."""
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[1] % NIBBLE_BLOCK))
    below, above = padded.view(len(codes), -1, 2, NIBBLE_BLOCK // 2).unbind(2)
    return (below | above << 4).flatten(1)


def unpack_nibbles(packed: Tensor, num_inputs: int) -> Tensor:
    blocks = packed.view(len(packed), -1, NIBBLE_BLOCK // 2)
    return torch.cat([blocks & 15, blocks >> 4], dim=2).flatten(1)[:, :num_inputs]
