"""What a format's reader must do, and the tools that the readers share."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from loramux.errors import ModelError
from loramux.models.formats.quantized import Quantized
from loramux.models.stored import StoredModule

Value = TypeVar("Value")

WAY_OUT = (
    "Serve the 16-bit checkpoint instead, with `quantization: fp8` or `nf4` if it must be small"
)


class StoredQuantized(NamedTuple):
    """A module whose tensors have been checked, and not yet read."""

    group_size: int
    """How many consecutive inputs share a scale; `WHOLE_ROW` if shards may divide them anywhere."""
    read: Callable[[torch.device], Quantized]


class Reader(Protocol):
    """One `quant_method`. Its constructor refuses the options that it does not implement."""

    name: str
    """`fp8` or `nf4` if it is what the setting of that name makes, which then may name it."""
    folded_by: str | None
    """The method that this format is made with, if that rescales the projections' inputs."""

    def open(self, module: StoredModule) -> StoredQuantized | None:
        """Claim a linear layer's tensors; None if it was left in 16 bits.

        The tensors decide that. Each library matches its list of skipped modules by other rules.
        """

    def imitate(self, weight: Tensor) -> Quantized:
        """Round a matrix to this format's width and groups, for `random_weights`."""


@dataclass(frozen=True)
class Fields:
    """A `quantization_config`, or an object inside it."""

    values: Mapping[str, Any]
    path: str = "quantization_config"

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.values.get(name) is None else self.values[name]

    def one_of(self, name: str, *implemented: Value, default: Value | None = None) -> Value:
        value = self.get(name, default)
        for choice in implemented:
            if choice == (value.lower() if isinstance(value, str) else value):
                return choice
        raise self.refusal(name, f"only {', '.join(map(repr, implemented))}")

    def size(self, name: str, default: int | None = None) -> int:
        """A positive whole number, or -1 for all."""
        value = self.get(name, default)
        if type(value) is not int or not (value > 0 or value == -1):
            raise self.refusal(name, "only a positive whole number or -1")
        return value

    def block(self, name: str) -> tuple[int, int]:
        value = self.get(name)
        if isinstance(value, str) and re.fullmatch(r"\d+x\d+", value):  # as older files have it
            value = [int(side) for side in value.split("x")]
        match value:
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                return rows, columns
        raise self.refusal(name, "only [rows, columns]")

    def must_be_empty(self, name: str) -> None:
        if self.get(name):
            raise self.refusal(name, "since it changes the maths")

    def inner(self, name: str) -> "Fields":
        if not isinstance(self.get(name), dict):
            raise self.refusal(name, "only a JSON object")
        return Fields(self.values[name], f"{self.path}.{name}")

    def optional(self, name: str) -> "Fields":
        return self.inner(name) if self.get(name) else Fields({})

    def refusal(self, name: str, reason: str) -> ModelError:
        shown = repr(self.values.get(name))[:80]
        return ModelError(f"{self.path}.{name}={shown} is not supported, {reason}. {WAY_OUT}")


def ceil_divide(count: int, size: int) -> int:
    return -(-count // size)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Split each word of the last dimension into uint8 codes of 4 or 8 bits, the lowest first."""
    codes: Tensor = words.contiguous().view(torch.uint8)
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)


def centre(codes: Tensor, bits: int) -> Tensor:
    """From unsigned codes or zero points to int8, with the middle of their range at 0."""
    return codes.sub(1 << bits - 1).view(torch.int8)


def integer_codes(codes: Tensor, bits: int) -> Tensor:
    """Unsigned codes as `Quantized` holds them."""
    return codes if bits == 4 else centre(codes, bits)


def spread_rows(scales: Tensor, rows_per_scale: int, num_outputs: int) -> Tensor:
    """[outputs, groups], from a scale for each block, or one for the whole tensor."""
    grid: Tensor = torch.atleast_2d(scales)
    return grid.repeat_interleave(min(rows_per_scale, num_outputs), dim=0)[:num_outputs]
