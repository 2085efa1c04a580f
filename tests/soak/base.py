"""The soak's model: the zoo's Llama as an FP8 checkpoint, its float32 twin, and Medusa heads."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load_file, save_file

from tests.zoo import build_base, load_base
from tests.zoo.medusa import save_heads
from tests.zoo.quantized.formats import FORMATS
from tests.zoo.quantized.writers import write_fp8


class Base(NamedTuple):
    served: Path
    twin: Path
    """The same weights dequantised, for PEFT."""
    heads: Path


def build_quantized_base(home):
    base, settings = Base(home / "base", home / "twin", home / "heads"), FORMATS["fp8_tensor"]
    shutil.copytree(build_base("llama", base.twin), base.served)
    stored, dequantized = {}, load_file(base.twin / "model.safetensors")
    for key, weight in dequantized.items():
        parts = {"weight": weight}
        if key.endswith("_proj.weight"):
            parts, dequantized[key] = write_fp8(key, weight, settings)
        stored |= {key.removesuffix("weight") + end: part for end, part in parts.items()}
    for folder, tensors in ((base.served, stored), (base.twin, dequantized)):
        save_file(tensors, folder / "new.safetensors", metadata={"format": "pt"})
        (folder / "new.safetensors").replace(folder / "model.safetensors")
    config = json.loads((base.served / "config.json").read_text())
    (base.served / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    save_heads(base.heads, load_base(base.twin), num_heads=2)
    return base
