"""FP8 as Qwen, DeepSeek and AutoFP8 store it: a scale for each block, or one for the tensor.

`weight_scale_inv` multiplies, despite its name. A static `input_scale` is not used: each token's
activations get a scale of their own, which costs no more and cannot saturate.
"""

import torch
from torch import Tensor

from loramux.models.formats import rounding
from loramux.models.formats.quantized import WHOLE_ROW, Quantized
from loramux.models.formats.readers.reader import Fields, StoredQuantized, ceil_divide, spread_rows
from loramux.models.stored import FLOATS, StoredModule


class Fp8Reader:
    name = "fp8"
    folded_by: str | None = None

    def __init__(self, fields: Fields) -> None:
        fields.one_of("fmt", "e4m3", default="e4m3")
        fields.one_of("activation_scheme", "dynamic", "static", default="dynamic")
        self._block = fields.block("weight_block_size") if fields.get("weight_block_size") else None

    def open(self, module: StoredModule) -> StoredQuantized | None:
        if module.dtype("weight") != "F8_E4M3":
            return None
        num_outputs, num_inputs = module.shape
        rows, columns = self._block or (num_outputs, WHOLE_ROW)
        name = (
            "weight_scale_inv" if self._block or module.has("weight_scale_inv") else "weight_scale"
        )
        grid = [ceil_divide(num_outputs, rows), ceil_divide(num_inputs, columns)]
        codes = module.take("weight", ["F8_E4M3"], module.shape)
        scales = module.take(name, FLOATS, grid, *([] if self._block else [[], [1]]))
        module.skip("input_scale", "activation_scale")

        def read(device: torch.device) -> Quantized:
            by_row = spread_rows(scales.read(device), rows, num_outputs)
            return Quantized(codes.read(device), by_row, columns, takes_fp8=True)

        return StoredQuantized(columns, read)

    def imitate(self, weight: Tensor) -> Quantized:
        return rounding.to_fp8(weight, self._block[1] if self._block else WHOLE_ROW)
