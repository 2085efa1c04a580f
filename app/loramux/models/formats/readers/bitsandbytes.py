"""bitsandbytes' NF4 and FP4. Blocks run over the flattened matrix, and the high nibble is first.

    weight             the codes, two to a byte     weight.quant_map  the 16 values
    weight.absmax      a scale for each block       weight.quant_state.*  the sizes, as JSON

With double quantisation `absmax` holds 8-bit codes, which `nested_*` turn into the scales.
"""

import json
import math

import torch
from torch import Tensor

from loramux.errors import ModelError
from loramux.models.formats import rounding
from loramux.models.formats.quantized import Quantized
from loramux.models.formats.readers.reader import Fields, StoredQuantized, ceil_divide, unpack
from loramux.models.stored import StoredModule, StoredTensor

_STORAGE_BYTES = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4}  # FSDP keeps the bytes as floats


class BitsAndBytesReader:
    folded_by: str | None = None

    def __init__(self, fields: Fields) -> None:
        if fields.get("load_in_8bit"):
            raise fields.refusal("load_in_8bit", "only load_in_4bit")
        self.name = fields.one_of("bnb_4bit_quant_type", "nf4", "fp4", default="fp4")

    def open(self, module: StoredModule) -> StoredQuantized | None:
        state_name = f"weight.quant_state.bitsandbytes__{self.name}"
        if not (
            module.has(state_name) or module.has("weight.absmax") or module.dtype("weight") == "U8"
        ):
            return None
        state = _read_state(module.take(state_name, ["U8"]), module.shape)
        block_size, num_weights = state.size("blocksize"), math.prod(module.shape)
        num_blocks = ceil_divide(num_weights, block_size)
        width = 2 * _STORAGE_BYTES.get(module.dtype("weight") or "", 1)
        codes = module.take("weight", _STORAGE_BYTES, [ceil_divide(num_weights, width), 1])
        table = module.take("weight.quant_map", ["F32"], [16])
        is_nested = "nested_offset" in state.values
        absmax = module.take("weight.absmax", ["U8" if is_nested else "F32"], [num_blocks])
        if is_nested:
            nested_size = state.size("nested_blocksize")
            nested_table = module.take("weight.nested_quant_map", ["F32"], [256])
            nested_scales = module.take(
                "weight.nested_absmax", ["F32"], [ceil_divide(num_blocks, nested_size)]
            )

        def read(device: torch.device) -> Quantized:
            scales = absmax.read(device)
            if is_nested:
                outer = nested_scales.read(device).repeat_interleave(nested_size)[:num_blocks]
                scales = nested_table.read(device)[scales.int()] * outer + state.get(
                    "nested_offset"
                )
            nibbles = unpack(codes.read(device), 4).view(-1, 2).flip(1)
            values = tuple(table.read(device).tolist())
            return rounding.from_flat_blocks(nibbles, scales, block_size, values, module.shape)

        return StoredQuantized(math.gcd(block_size, module.shape[1]), read)

    def imitate(self, weight: Tensor) -> Quantized:
        return rounding.to_nf4(weight)


def _read_state(stored: StoredTensor, shape: tuple[int, int]) -> Fields:
    try:
        state = dict(json.loads(stored.read(torch.device("cpu")).numpy().tobytes()))
    except (ValueError, TypeError):
        raise ModelError(f"{stored.key} is not a JSON object; the checkpoint is damaged") from None
    if state.get("shape") != list(shape):
        raise ModelError(
            f"{stored.key} has shape {state.get('shape')}; the config implies {list(shape)}"
        )
    return Fields(state, stored.key)
