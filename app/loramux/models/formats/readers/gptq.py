"""GPTQ, as AutoGPTQ and GPTQModel store it. Codes are packed along the inputs, lowest bits first.

qweight  int32 [inputs * bits / 32, outputs]     scales  [groups, outputs]
qzeros   int32 [groups, outputs * bits / 32]     g_idx   [inputs], each input's group
"""

import torch
from torch import Tensor

from loramux.errors import ModelError
from loramux.models.formats import rounding
from loramux.models.formats.quantized import WHOLE_ROW, Quantized
from loramux.models.formats.readers.reader import (
    Fields,
    StoredQuantized,
    ceil_divide,
    centre,
    integer_codes,
    unpack,
)
from loramux.models.stored import FLOATS, StoredModule, StoredTensor

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


class GptqReader:
    name = "gptq"
    folded_by: str | None = None

    def __init__(self, fields: Fields) -> None:
        self._bits = fields.one_of("bits", 4, 8)
        self._group_size = fields.size("group_size", -1)
        field = "checkpoint_format" if fields.get("checkpoint_format") else "format"
        self._layout = fields.one_of(field, "gptq", "gptq_v2", default="gptq")
        self._needs_g_idx = bool(fields.get("desc_act"))
        self._varies = bool(fields.get("dynamic"))  # so each module's own shapes must tell
        overrides = fields.optional("dynamic").values.values()
        self._is_symmetric = fields.get("sym") is True and not any(
            isinstance(override, dict) and "sym" in override for override in overrides
        )
        for name in ("is_marlin_format", "rotation", "adapter"):
            fields.must_be_empty(name)

    def open(self, module: StoredModule) -> StoredQuantized | None:
        if not module.has("qweight"):
            return None
        num_outputs, num_inputs = module.shape
        widths = (4, 8) if self._varies else (self._bits,)
        shapes = [[ceil_divide(num_inputs * bits, 32), num_outputs] for bits in widths]
        codes = module.take("qweight", ["I32"], *shapes)
        bits = widths[shapes.index(codes.shape)]
        sizes = [WHOLE_ROW if self._group_size == -1 else self._group_size]
        sizes += [WHOLE_ROW, *(2**power for power in range(4, 11))] if self._varies else []
        shapes = [[ceil_divide(num_inputs, size), num_outputs] for size in sizes]
        scales = module.take("scales", FLOATS, *shapes)
        group_size, num_groups = sizes[shapes.index(scales.shape)], scales.shape[0]
        zeros = module.take("qzeros", ["I32"], [num_groups, ceil_divide(num_outputs * bits, 32)])
        g_idx = None
        if self._needs_g_idx or module.has("g_idx"):
            g_idx = module.take("g_idx", ["I32", "I64"], [num_inputs])

        def read(device: torch.device) -> Quantized:
            words = zeros.read(device)
            if self._layout == "gptq":
                # It stores each zero less 1, subtracted from the whole word: a 0 borrows.
                words = words + _ONE_IN_EACH_CODE[bits]
            points = centre(unpack(words, bits)[:, :num_outputs], bits).T
            if self._is_symmetric and points.any():
                raise ModelError(
                    f"{zeros.key} is off centre, although quantization_config has sym: true. Its "
                    f"checkpoint_format is read as {self._layout!r}; 'gptq' and 'gptq_v2' store "
                    "zero points differently, so set the one that wrote these files"
                )
            return Quantized(
                integer_codes(unpack(codes.read(device).T, bits)[:, :num_inputs], bits),
                scales.read(device).T,
                group_size,
                zeros=points,
                scattered_groups=read_groups(g_idx, group_size, device),
            )

        return StoredQuantized(group_size, read)

    def imitate(self, weight: Tensor) -> Quantized:
        group_size = WHOLE_ROW if self._group_size == -1 else self._group_size
        return rounding.to_integers(weight, self._bits, group_size)


def read_groups(g_idx: StoredTensor | None, group_size: int, device: torch.device) -> Tensor | None:
    """Each input's group; None if they are simply in order."""
    if g_idx is None:
        return None
    groups = g_idx.read(device).long()
    in_order = torch.arange(len(groups), device=device) // group_size
    if groups.min() < 0 or groups.max() > in_order[-1]:
        raise ModelError(f"{g_idx.key} names a group that has no scale; the checkpoint is damaged")
    return None if torch.equal(groups, in_order) else groups
