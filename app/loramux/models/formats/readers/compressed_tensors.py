"""compressed-tensors, which llm-compressor writes. Each module follows one of the config's groups.

    8-bit floats or integers   weight         [outputs, inputs]
    packed integers            weight_packed  int32 [outputs, inputs * bits / 32], lowest bits first
    4-bit floats               weight_packed  uint8 [outputs, inputs / 2]

`weight_scale` has one value for each tensor, row, group or block. Only FP8 activations are
quantised here. Integer and 4-bit ones stay in 16 bits, which is closer to the original model.
"""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from loramux.errors import ModelError
from loramux.models.formats import rounding
from loramux.models.formats.quantized import WHOLE_ROW, Quantized
from loramux.models.formats.readers.gptq import read_groups
from loramux.models.formats.readers.reader import (
    Fields,
    StoredQuantized,
    ceil_divide,
    centre,
    integer_codes,
    spread_rows,
    unpack,
)
from loramux.models.stored import FLOATS, StoredModule
from loramux_kernels.operands import E2M1

_FORMATS = ("float", "int", "naive", "pack", "nvfp4-pack", "mxfp4-pack")
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")


@dataclass(frozen=True)
class _Scheme:
    targets: tuple[str, ...]
    patterns: tuple[re.Pattern[str], ...]
    bits: int
    is_float: bool
    is_symmetric: bool
    rows_per_scale: int
    group_size: int
    has_g_idx: bool
    activations: tuple[object, object]
    """Their type and bits."""

    @property
    def takes_fp8(self) -> bool:
        return self.activations == ("float", 8)

    @classmethod
    def parse(cls, group: Fields) -> "_Scheme":
        weights = group.inner("weights")
        size = weights.size("group_size") if weights.get("group_size") else None
        implied = "tensor" if size is None else "channel" if size == -1 else "group"
        strategy = weights.one_of("strategy", *_STRATEGIES, default=implied)
        block = (WHOLE_ROW if strategy == "tensor" else 1, WHOLE_ROW)
        if strategy == "block":
            block = weights.block("block_structure")
        elif strategy.endswith("group") and size != -1:
            block = (1, weights.size("group_size"))
        targets = tuple(map(str, group.get("targets", ["Linear"])))
        try:
            patterns = tuple(re.compile(each[3:]) for each in targets if each.startswith("re:"))
        except re.error as error:
            raise group.refusal("targets", f"since it holds a broken pattern ({error})") from None
        inputs = group.optional("input_activations")
        return cls(
            targets,
            patterns,
            weights.one_of("num_bits", 4, 8),
            weights.one_of("type", "int", "float", default="int") == "float",
            weights.one_of("symmetric", True, False, default=True),
            *block,
            has_g_idx=weights.get("actorder") in ("group", "dynamic", True),
            activations=(inputs.get("type"), inputs.get("num_bits")),
        )


class CompressedTensorsReader:
    def __init__(self, fields: Fields) -> None:
        fields.must_be_empty("transform_config")
        if fields.optional("sparsity_config").get("format", "dense") != "dense":
            fields.must_be_empty("sparsity_config")  # dense means only that many weights are 0
        groups = fields.optional("config_groups")
        self._schemes = []
        for group in map(groups.inner, groups.values):
            if group.get("weights"):
                holder = group if group.get("format") else fields
                holder.one_of("format", *(f"{name}-quantized" for name in _FORMATS))
                self._schemes.append(_Scheme.parse(group))
        is_fp8 = {(scheme.is_float, scheme.bits) for scheme in self._schemes} == {(True, 8)}
        self.name = "fp8" if is_fp8 else "compressed-tensors"
        is_w8a8 = any(scheme.activations == ("int", 8) for scheme in self._schemes)
        self.folded_by = "SmoothQuant, if it is like most W8A8 models" if is_w8a8 else None

    def open(self, module: StoredModule) -> StoredQuantized | None:
        if not (module.has("weight_packed") or module.dtype("weight") in ("F8_E4M3", "I8")):
            return None
        scheme, (num_outputs, num_inputs) = self._find_scheme(module.path), module.shape
        grid = [
            ceil_divide(num_outputs, scheme.rows_per_scale),
            ceil_divide(num_inputs, scheme.group_size),
        ]
        grids = [grid, [], [1]] if grid == [1, 1] else [grid]
        module.skip("weight_shape", "input_scale", "input_zero_point", "input_global_scale")
        opener = _open_fp4 if scheme.is_float and scheme.bits == 4 else _open_plain
        return StoredQuantized(scheme.group_size, opener(module, scheme, grids))

    def imitate(self, weight: Tensor) -> Quantized:
        if not self._schemes:
            raise ModelError("quantization_config has no group that quantises weights")
        scheme = self._schemes[0]
        if not scheme.is_float:
            return rounding.to_integers(weight, scheme.bits, scheme.group_size)
        if scheme.bits == 4:
            return rounding.to_fp4(weight, scheme.group_size)
        return dataclasses.replace(
            rounding.to_fp8(weight, scheme.group_size), takes_fp8=scheme.takes_fp8
        )

    def _find_scheme(self, path: str) -> _Scheme:
        """In the library's order: by the module's name, then by a pattern, then by its class."""
        kind, schemes = "Embedding" if path.endswith("embed_tokens") else "Linear", self._schemes
        found = [
            *(scheme for scheme in schemes if path in scheme.targets),
            *(scheme for scheme in schemes if any(each.match(path) for each in scheme.patterns)),
            *(scheme for scheme in schemes if kind in scheme.targets or len(schemes) == 1),
        ]
        if found:
            return found[0]
        raise ModelError(f"{path} is quantised, but no group of quantization_config targets it")


def _open_plain(
    module: StoredModule, scheme: _Scheme, grids: list[list[int]]
) -> Callable[[torch.device], Quantized]:
    """FP8, or integers whether packed or not."""
    (num_outputs, num_inputs), bits = module.shape, scheme.bits
    is_packed = module.has("weight_packed") and not scheme.is_float
    if is_packed:
        codes = module.take(
            "weight_packed", ["I32"], [num_outputs, ceil_divide(num_inputs * bits, 32)]
        )
    else:
        codes = module.take("weight", ["F8_E4M3" if scheme.is_float else "I8"], module.shape)
    scales, zeros, g_idx = module.take("weight_scale", FLOATS, *grids), None, None
    if module.dtype("weight_zero_point") == "I32":
        packed_grid = [ceil_divide(grids[0][0] * bits, 32), grids[0][1]]
        zeros = module.take("weight_zero_point", ["I32"], packed_grid)
    elif not scheme.is_symmetric or module.has("weight_zero_point"):
        zeros = module.take("weight_zero_point", ["I8"], *grids)
    if scheme.has_g_idx or module.has("weight_g_idx"):
        g_idx = module.take("weight_g_idx", ["I32", "I64"], [num_inputs])

    def read(device: torch.device) -> Quantized:
        values, points = codes.read(device), None
        if is_packed:
            values = integer_codes(unpack(values, bits)[:, :num_inputs], bits)
        if zeros:
            points = zeros.read(device)
            points = centre(unpack(points.T, bits), bits).T if zeros.dtype == "I32" else points
            points = spread_rows(points, scheme.rows_per_scale, num_outputs)
        return Quantized(
            values,
            spread_rows(scales.read(device), scheme.rows_per_scale, num_outputs),
            scheme.group_size,
            zeros=points,
            scattered_groups=read_groups(g_idx, scheme.group_size, device),
            takes_fp8=scheme.takes_fp8,
        )

    return read


def _open_fp4(
    module: StoredModule, scheme: _Scheme, grids: list[list[int]]
) -> Callable[[torch.device], Quantized]:
    """NVFP4's scales are FP8, over a global one. MXFP4's are powers of two, stored as exponents."""
    num_outputs, num_inputs = module.shape
    codes = module.take("weight_packed", ["U8"], [num_outputs, num_inputs // 2])
    scales = module.take("weight_scale", ["F8_E4M3", "U8"], [num_outputs, grids[0][1]])
    divisor = None if scales.dtype == "U8" else module.take("weight_global_scale", FLOATS, [], [1])

    def read(device: torch.device) -> Quantized:
        by_group = scales.read(device)
        return Quantized(
            unpack(codes.read(device), 4),
            by_group if divisor else torch.exp2(by_group - 127.0).bfloat16(),
            scheme.group_size,
            table=E2M1,
            global_scale=float(1 / divisor.read(device).double()) if divisor else 1.0,
        )

    return read
