"""A projection's weight on the device. The blocks multiply by it, and never learn its format."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from loramux_kernels import reference
from loramux_kernels.interface import Kernels
from loramux_kernels.operands import Activations, Product, QuantizedWeight
from loramux_kernels.tiles import Tiles


@dataclass(frozen=True)
class ExpertRows:
    """Which expert each row of a batch goes to."""

    tiles: Tiles
    keys: Tensor
    """[rows] `expert * num_slots + adapter slot`, ascending."""
    num_slots: int
    num_experts: int

    @cached_property
    def experts(self) -> Tensor:
        """[rows], with the last expert for a padding row."""
        return (self.keys // self.num_slots).clamp_(max=self.num_experts - 1)


class Weight(Protocol):
    """[outputs, inputs], or for a layer's experts one such for each."""

    num_outputs: int
    takes_fp8: bool
    """Whether it multiplies FP8 activations. It rounds any that come without their codes."""

    def multiply(self, x: Activations) -> Product: ...

    def multiply_experts(self, x: Activations, rows: ExpertRows) -> Tensor: ...

    def read_rows(self, start: int, stop: int) -> Tensor:
        """Some rows in float32, in the checkpoint's order of inputs. Not for experts."""


class DenseWeight:
    takes_fp8 = False

    def __init__(self, kernels: Kernels, tensor: Tensor) -> None:
        self._kernels, self.tensor, self.num_outputs = kernels, tensor, tensor.shape[-2]

    def multiply(self, x: Activations) -> Product:
        return Product(self._kernels.linear(x.values, self.tensor))

    def multiply_experts(self, x: Activations, rows: ExpertRows) -> Tensor:
        return self._kernels.grouped_gemm(x.values, self.tensor, rows.tiles)

    def read_rows(self, start: int, stop: int) -> Tensor:
        return self.tensor[start:stop].float()


class PackedWeight:
    """Eight or four bits."""

    def __init__(self, kernels: Kernels, packed: QuantizedWeight, takes_fp8: bool) -> None:
        self._kernels, self._packed = kernels, packed
        self.num_outputs, self.takes_fp8 = packed.num_outputs, takes_fp8

    def multiply(self, x: Activations) -> Product:
        return self._kernels.quantized_linear(self._prepare(x), self._packed)

    def multiply_experts(self, x: Activations, rows: ExpertRows) -> Tensor:
        return self._kernels.quantized_grouped_gemm(self._prepare(x), self._packed, rows.tiles)

    def read_rows(self, start: int, stop: int) -> Tensor:
        # The reference, since a new shape of Triton kernel would have to be compiled while serving.
        first = start - start % self._packed.rows_per_scale
        rows = reference.dequantize(self._packed.rows(first, stop), torch.float32)
        return rows[start - first : stop - first]

    def _prepare(self, x: Activations) -> Activations:
        if not self.takes_fp8:
            return Activations(x.values)
        return self._kernels.quantize_rows(x.values) if x.codes is None else x


class ReorderedWeight:
    """One whose inputs were sorted by their group when it was loaded, so x must be sorted alike."""

    takes_fp8 = False

    def __init__(self, weight: Weight, inputs: Tensor, num_inputs: int) -> None:
        """`inputs` is [columns] or [experts, columns]: the input that each column stands for."""
        self._weight, self._inputs, self._num_inputs = weight, inputs, num_inputs
        self.num_outputs = weight.num_outputs

    def multiply(self, x: Activations) -> Product:
        return self._weight.multiply(Activations(x.values.index_select(1, self._inputs)))

    def multiply_experts(self, x: Activations, rows: ExpertRows) -> Tensor:
        gathered = x.values.gather(1, self._inputs[rows.experts])
        return self._weight.multiply_experts(Activations(gathered), rows)

    def read_rows(self, start: int, stop: int) -> Tensor:
        rows = self._weight.read_rows(start, stop)
        return rows.new_zeros(len(rows), self._num_inputs).index_add_(1, self._inputs, rows)


class SideBySideWeight:
    """Slices of one projection whose formats differ, so that each needs a product of its own."""

    def __init__(self, kernels: Kernels, slices: Sequence[Weight]) -> None:
        self._kernels, self._slices = kernels, slices
        self.num_outputs = sum(each.num_outputs for each in slices)
        self.takes_fp8 = any(each.takes_fp8 for each in slices)

    def multiply(self, x: Activations) -> Product:
        products = [self._kernels.finish_product(each.multiply(x)) for each in self._slices]
        return Product(torch.cat(products, dim=1))

    def multiply_experts(self, x: Activations, rows: ExpertRows) -> Tensor:
        return torch.cat([each.multiply_experts(x, rows) for each in self._slices], dim=1)

    def read_rows(self, start: int, stop: int) -> Tensor:
        parts = []
        for each in self._slices:
            if start < each.num_outputs and stop > 0:
                parts.append(each.read_rows(max(start, 0), min(stop, each.num_outputs)))
            start, stop = start - each.num_outputs, stop - each.num_outputs
        return torch.cat(parts)
