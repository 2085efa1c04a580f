"""An adapter that a trainer hands over in memory, written out as PEFT would save it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loramux.adapters.files import CONFIG, SAFETENSORS, refusal
from loramux.adapters.sources.source import Files


@dataclass(frozen=True)
class TensorSource:
    config: Any
    """A `peft.LoraConfig`, or its fields as a mapping."""
    state_dict: Mapping[str, Any]
    """As from `peft.get_peft_model_state_dict`, on any device."""
    label: str = "tensors"

    def read_files(self) -> Files:
        import safetensors.torch  # brings in torch, which the other sources do without
        import torch

        try:
            fields = self.config if isinstance(self.config, Mapping) else self.config.to_dict()
            # Sorted for a stable version, but not within the patterns, where the first match wins.
            ordered = dict(sorted({"peft_type": "LORA", **fields}.items()))
            config = json.dumps(ordered, default=sorted)
        except (AttributeError, TypeError, ValueError) as error:
            cause = f"the config is not a LoraConfig or a mapping of JSON values ({error})"
            raise refusal(self.label, cause, "Pass model.peft_config['default']") from None
        try:
            copies = {
                key: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
                for key, tensor in self.state_dict.items()
            }
            weights = safetensors.torch.save(copies, metadata={"format": "pt"})
        except Exception as error:
            cause = f"the state dict is not a mapping of names to whole, dense tensors ({error})"
            raise refusal(self.label, cause, "Pass peft.get_peft_model_state_dict(model)") from None
        yield CONFIG, [config.encode()]
        yield SAFETENSORS, [weights]
