"""AWQ, as AutoAWQ stores it. Codes are packed along the outputs, in an order of its own.

qweight  int32 [inputs, outputs / 8]     qzeros  int32 [groups, outputs / 8]
scales   [groups, outputs]
"""

import dataclasses

import torch
from torch import Tensor

from loramux.models.formats import rounding
from loramux.models.formats.quantized import WHOLE_ROW, Quantized
from loramux.models.formats.readers.reader import (
    Fields,
    StoredQuantized,
    ceil_divide,
    centre,
    unpack,
)
from loramux.models.stored import FLOATS, StoredModule

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


class AwqReader:
    name = "awq"
    folded_by: str | None = "AWQ"

    def __init__(self, fields: Fields) -> None:
        fields.one_of("w_bit" if fields.get("w_bit") else "bits", 4, default=4)
        fields.one_of("version" if fields.get("version") else "format", "gemm", default="gemm")
        fields.one_of("zero_point", True, default=True)
        size = fields.size("q_group_size" if fields.get("q_group_size") else "group_size", 128)
        self._group_size = WHOLE_ROW if size == -1 else size

    def open(self, module: StoredModule) -> StoredQuantized | None:
        if not module.has("qweight"):
            return None
        num_outputs, num_inputs = module.shape
        num_groups = ceil_divide(num_inputs, self._group_size)
        codes = module.take("qweight", ["I32"], [num_inputs, num_outputs // 8])
        zeros = module.take("qzeros", ["I32"], [num_groups, num_outputs // 8])
        scales = module.take("scales", FLOATS, [num_groups, num_outputs])

        def read(device: torch.device) -> Quantized:
            return Quantized(
                _unpack_outputs(codes.read(device)),
                scales.read(device).T,
                self._group_size,
                zeros=centre(_unpack_outputs(zeros.read(device)), 4),
            )

        return StoredQuantized(self._group_size, read)

    def imitate(self, weight: Tensor) -> Quantized:
        rounded = rounding.to_integers(weight, 4, self._group_size)
        # The same values with a zero point, since that costs the kernels something.
        zeros = torch.full_like(rounded.scales, -1, dtype=torch.int8)
        return dataclasses.replace(rounded, codes=rounded.codes - 1, zeros=zeros)


def _unpack_outputs(words: Tensor) -> Tensor:
    """Returns the outputs as rows."""
    by_word = unpack(words, 4).view(len(words), -1, 8)
    return by_word[..., _NIBBLE_OF_OUTPUT].flatten(1).T.contiguous()
