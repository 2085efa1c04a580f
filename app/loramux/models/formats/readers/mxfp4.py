"""MXFP4 as gpt-oss stores its experts: blocks of 32 4-bit floats, times a power of two."""

import dataclasses

import torch
from torch import Tensor

from loramux.models.formats import rounding
from loramux.models.formats.quantized import Quantized
from loramux.models.formats.readers.reader import Fields, StoredQuantized, unpack
from loramux.models.stored import StoredModule
from loramux_kernels.operands import E2M1

_BLOCK = 32
_EXPONENT_BIAS = 127


class Mxfp4Reader:
    name = "mxfp4"
    folded_by: str | None = None

    def __init__(self, fields: Fields) -> None:
        """It has no options."""

    def open(self, module: StoredModule) -> StoredQuantized | None:
        if not module.has("blocks"):
            return None
        grid = [module.shape[0], module.shape[1] // _BLOCK]
        blocks = module.take("blocks", ["U8"], [*grid, _BLOCK // 2])
        exponents = module.take("scales", ["U8"], grid)

        def read(device: torch.device) -> Quantized:
            scales = torch.exp2(exponents.read(device).float() - _EXPONENT_BIAS).bfloat16()
            return Quantized(unpack(blocks.read(device).flatten(1), 4), scales, _BLOCK, table=E2M1)

        return StoredQuantized(_BLOCK, read)

    def imitate(self, weight: Tensor) -> Quantized:
        rounded = rounding.to_table(weight, E2M1, _BLOCK)
        return dataclasses.replace(rounded, scales=rounded.scales.bfloat16())
