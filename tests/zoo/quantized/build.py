"""Building one quantised base, its twin and its adapters."""

import dataclasses
import json
import shutil
from functools import cache, partial

import torch
from safetensors.torch import load_file, save_file

from tests.zoo.bases import build_base, seeded
from tests.zoo.build import build_case, build_once, seed_for
from tests.zoo.cases import ALL, FUSED, IN, OUT, QV, Case, on
from tests.zoo.edits import set_config
from tests.zoo.quantized.formats import FORMATS, GROUP
from tests.zoo.quantized.writers import WRITERS, spread
from tests.zoo.records import Zoo, load_zoo, save_answers

TWIN = "_float32"
_SIZES = dict(
    hidden_size=256, intermediate_size=768, num_hidden_layers=2, head_dim=64, num_key_value_heads=4
)
_FOR_EXPERTS = ("ct_fp8_dynamic", "fp8_block", "ct_w4a16", "gptq_desc_act", "awq", "nf4")
BASES = [
    *(f"llama-{name}" for name in FORMATS),
    *(f"qwen3_moe-{name}" for name in _FOR_EXPERTS),
    "qwen2-awq",
    "phi3-nf4",
]
_DENSE_FORMS = {
    "dora": ALL | dict(use_dora=True),
    "saved_head": on(*QV, "o_proj", IN, modules_to_save=[OUT, "norm"], r=3),
}


@cache
def cached_quantized_zoo(base: str, seed: int = 0) -> Zoo:
    forms = {"experts": FUSED} if "moe" in base else _DENSE_FORMS
    cases = [Case(f"{base}-{name}", base, options) for name, options in forms.items()]
    return load_zoo(build_once(partial(_build, cases, seed), base, seed), cases)


def _build(cases, seed, out):
    base = cases[0].base
    _build_base(base, out / "bases" / base, seed_for(seed, base))
    on_twin = [dataclasses.replace(case, base=base + TWIN) for case in cases]
    answers = {case.name: build_case(case, out, seed) for case in on_twin}
    for name in answers:  # or their saved norms would be refused where scales may be folded in
        set_config(base_model_name_or_path=f"bases/{base}")(out / "adapters" / name)
    save_answers(out, answers)


def _build_base(name, folder, seed):
    family, format_name = name.split("-")
    settings = FORMATS[format_name]
    sizes = _SIZES | (dict(moe_intermediate_size=256) if "moe" in family else {})
    twin = shutil.copytree(build_base(family, folder, seed, **sizes), folder.with_name(name + TWIN))
    dtype = "float16" if settings["quant_method"] in ("gptq", "awq") else "bfloat16"
    skipped = tuple(settings.get("llm_int8_skip_modules", ()))
    stored, dequantized = {}, {}
    with seeded(seed):
        for key, weight in load_file(folder / "model.safetensors").items():
            if key.endswith("_proj.weight") and not key.startswith(skipped):
                uneven = _make_uneven(weight).to(getattr(torch, dtype))
                parts, dequantized[key] = WRITERS[settings["quant_method"]](key, uneven, settings)
                stored |= {key.removesuffix("weight") + end: part for end, part in parts.items()}
            else:
                stored[key] = weight.to(getattr(torch, dtype))
                dequantized[key] = stored[key].float()
    _save(folder, stored, dtype=dtype, quantization_config=settings)
    _save(twin, dequantized)


def _make_uneven(weight):
    """So that a scale in the wrong place shows."""
    rows, columns = weight.shape
    for grid in (rows, 1), (1, columns), (rows // GROUP, columns // GROUP):
        weight = weight * spread(torch.rand(grid) + 0.5, weight)
    return weight


def _save(folder, tensors, **fields):
    tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields, indent=2))
