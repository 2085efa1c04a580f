"""An adapter that a trainer hands over in memory, written out as PEFT would save it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, chain, groupby
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from loramux.adapters.files import BLOCK_BYTES, CONFIG, SAFETENSORS, refusal
from loramux.adapters.sources.source import Files


@dataclass(frozen=True)
class TensorSource:
    config: Any
    """A `peft.LoraConfig`, or its fields as a mapping."""
    state_dict: Mapping[str, Any]
    """As from `peft.get_peft_model_state_dict`, on any device."""
    label: str = "tensors"

    def read_files(self) -> Files:
        try:
            fields = self.config if isinstance(self.config, Mapping) else self.config.to_dict()
            # Sorted for a stable version, but not within the patterns, where the first match wins.
            ordered = dict(sorted({"peft_type": "LORA", **fields}.items()))
            config = json.dumps(ordered, default=sorted)
        except (AttributeError, TypeError, ValueError) as error:
            cause = f"the config is not a LoraConfig or a mapping of JSON values ({error})"
            raise refusal(self.label, cause, "Pass model.peft_config['default']") from None
        try:
            header, contents = self._lay_out()
        except (AttributeError, TypeError, RuntimeError) as error:
            cause = f"the state dict is not a mapping of names to whole, dense tensors ({error})"
            raise refusal(self.label, cause, "Pass peft.get_peft_model_state_dict(model)") from None
        yield CONFIG, [config.encode()]
        yield SAFETENSORS, chain([header], _join_into_blocks(contents))

    def _lay_out(self) -> tuple[bytes, list[NDArray[Any]]]:
        """The file that `safetensors.torch.save` gives, without its two further copies.

        Those took 0.15 s for 84 MB, and a trainer waits for every push.
        """
        import torch  # which the other sources do without

        names = {torch.double: "F64", torch.float: "F32", torch.bfloat16: "BF16", torch.half: "F16"}
        for key, tensor in self.state_dict.items():
            if tensor.dtype not in names:
                cause = f"{key} is {tensor.dtype}, not a float of 16 bits or more"
                raise refusal(self.label, cause, "Pass the adapter alone and unquantised")
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        contents, end, order = [], 0, list(names)
        for _, key in sorted((order.index(t.dtype), key) for key, t in self.state_dict.items()):
            tensor = self.state_dict[key].detach().cpu().contiguous()
            bits = tensor.view(torch.int16) if tensor.itemsize == 2 else tensor
            contents.append(np.from_dlpack(bits))  # `numpy()` would stop FSDP resizing the storage
            start, end = end, end + tensor.nbytes
            dtype, shape = names[tensor.dtype], list(tensor.shape)
            entries[key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        header = orjson.dumps(entries)
        header += b" " * (-len(header) % 8)
        return len(header).to_bytes(8, "little") + header, contents


def _join_into_blocks(arrays: list[NDArray[Any]]) -> Iterator[bytes]:
    starts = accumulate((each.nbytes for each in arrays), initial=0)
    for _, run in groupby(zip(starts, arrays, strict=False), lambda pair: pair[0] // BLOCK_BYTES):
        yield b"".join(array.data for _, array in run)
