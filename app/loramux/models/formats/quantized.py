"""One quantised matrix, unpacked: what every format is read into."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from loramux_kernels.operands import MIN_GROUP_SIZE, NIBBLE_BLOCK

WHOLE_ROW = 2**24
"""The group size of a matrix with one scale for each row."""
ELEMENTS_AT_ONCE = 2**24
"""Bounds the float32 copies of a matrix that is being converted."""


@dataclass(frozen=True)
class Quantized:
    """W[n, k] = (value(codes[n, k]) - zeros[n, g]) * scales[n, g] * global_scale; k is in g."""

    codes: Tensor
    """[outputs, inputs]: FP8, int8, or for 4 bits uint8 from 0 to 15."""
    scales: Tensor
    """[outputs, groups]"""
    group_size: int
    zeros: Tensor | None = None
    """int8 [outputs, groups]"""
    table: tuple[float, ...] | None = None
    """The values of the 4-bit codes. Without it, the code c stands for c - 8."""
    global_scale: float = 1.0
    scattered_groups: Tensor | None = None
    """[inputs] int64: each input's group, if they are not in runs of `group_size` (`desc_act`)."""
    takes_fp8: bool = False
    """Whether it was made to multiply FP8 activations."""

    def dequantize(self) -> Tensor:
        """W in float32."""
        device, width = self.codes.device, self.codes.shape[1]
        table = torch.tensor(self.table or range(-8, 8), dtype=torch.float32, device=device)
        groups = self.scattered_groups
        if groups is None:
            groups = torch.arange(width, device=device) // self.group_size
        weight = torch.empty(self.codes.shape, dtype=torch.float32, device=device)
        num_rows = max(ELEMENTS_AT_ONCE // width, 1)
        for first in range(0, len(weight), num_rows):
            rows = slice(first, first + num_rows)
            codes = self.codes[rows]
            weight[rows] = table[codes.int()] if codes.dtype == torch.uint8 else codes.float()
            if self.zeros is not None:
                weight[rows] -= self.zeros[rows][:, groups]
            weight[rows] *= (self.scales[rows].float() * self.global_scale)[:, groups]
        return weight

    def has_finite_scales(self) -> bool:
        return math.isfinite(self.global_scale) and bool(self.scales.float().isfinite().all())

    def cut(self, rows: slice | Tensor, columns: slice) -> Self:
        """A part of it. If `columns` starts inside a group, the scales repeat for smaller ones."""
        codes, scales = self.codes[rows, columns], self.scales[rows]
        zeros = None if self.zeros is None else self.zeros[rows]
        part = dataclasses.replace(self, codes=codes, scales=scales, zeros=zeros)
        if self.scattered_groups is not None:
            return dataclasses.replace(part, scattered_groups=self.scattered_groups[columns])
        if scales.shape[1] == 1:
            return dataclasses.replace(part, group_size=WHOLE_ROW)
        start, stop, _ = columns.indices(self.codes.shape[1])
        size = kernel_group_size(self.group_size, start)
        return part.regroup(
            torch.arange(start, stop, size, device=codes.device) // self.group_size, size
        )

    def regroup(self, sources: Tensor, group_size: int) -> Self:
        """With groups of `group_size`, each with the scale and zero of its old one in `sources`."""
        return dataclasses.replace(
            self,
            scales=self.scales[:, sources],
            zeros=None if self.zeros is None else self.zeros[:, sources],
            group_size=group_size,
            scattered_groups=None,
        )

    def gather_groups(self) -> tuple[Self, Tensor]:
        """Sort scattered inputs into runs. Also returns the input that each column now stands for.

        A shard's inputs hold uneven parts of each group, so each is filled up to a whole number of
        runs with weights of exactly 0.
        """
        assert self.scattered_groups is not None
        groups, order = self.scattered_groups.sort(stable=True)
        counts = torch.bincount(groups, minlength=self.scales.shape[1])
        size = kernel_group_size(self.group_size)
        if len(groups) <= (len(counts) - 1) * self.group_size:  # a shard's part: pad it less
            size = max(math.gcd(size, NIBBLE_BLOCK) // 4, MIN_GROUP_SIZE)
        num_runs = -(-counts // size)
        padding_before = (num_runs * size - counts).cumsum(0).roll(1)
        padding_before[0] = 0
        places = torch.arange(len(groups), device=groups.device) + padding_before[groups]

        runs = self.regroup(torch.repeat_interleave(num_runs), size)
        zeros = (
            torch.zeros_like(runs.scales, dtype=torch.int8) if runs.zeros is None else runs.zeros
        )
        zero_codes = zeros + 8 if self.codes.dtype == torch.uint8 else zeros
        codes = zero_codes.to(self.codes.dtype).repeat_interleave(size, dim=1)
        codes[:, places] = self.codes[:, order]
        inputs = order.new_zeros(codes.shape[1]).index_copy_(0, places, order)
        return dataclasses.replace(runs, codes=codes), inputs


def kernel_group_size(group_size: int, first_input: int = 0) -> int:
    """The largest group that the kernels take and that spans no two, from `first_input` on."""
    size = math.gcd(group_size, first_input)
    return size if size % NIBBLE_BLOCK == 0 else math.gcd(size, NIBBLE_BLOCK)
