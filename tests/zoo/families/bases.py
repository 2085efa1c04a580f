"""Random weights for those configs, saved as the published checkpoints are."""

import copy
import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.zoo.bases import EXPERTS, HIDDEN, build_tokenizer, model_class, seeded
from tests.zoo.families.configs import BASES

_DRAWS = {  # the first pattern found in a tensor's name gives its mean and deviation
    r"bias$|embed_tokens|lm_head": (0.0, 0.4),
    r"sinks$": (1.0, 1.0),
    r"A_log$": (-2.5, 1.0),
    r"layer_scalar$|per_expert_scale$": (0.9, 0.2),
    r"router\.scale$": (HIDDEN**0.5, 2.0),
}
_RESAVED = {"gemma4_unified"}  # keeps the config that transformers writes, as a merged model would
_FUSED_EXPERTS = {"qwen3_5_moe"}
_MXFP4 = dict(
    quant_method="mxfp4",
    modules_to_not_convert=[
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
)


def build_base(name, folder, seed=0, **overrides):
    """Save the base `name`, with `overrides` to its text model's config, and return `folder`."""
    config = copy.deepcopy(BASES[name])
    config.get("text_config", config).update(overrides)
    with seeded(seed):
        parsed = transformers.AutoConfig.for_model(**copy.deepcopy(config))
        model = model_class(config).from_config(parsed)
        _randomise(model, name)
        model.save_pretrained(folder, save_original_format=name not in _FUSED_EXPERTS)
        weights = _as_published(name, load_file(folder / "model.safetensors"))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    build_tokenizer().save_pretrained(folder)
    config |= {"architectures": [type(model).__name__], "torch_dtype": "float32"}
    if name.endswith("mxfp4"):
        config["quantization_config"] = _MXFP4
    if name not in _RESAVED:
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


@torch.no_grad()
def _randomise(model, name):
    decoder = model.get_decoder()
    final = decoder.embedding_norm if name == "lfm2" else decoder.norm
    offset = 1.0 - float(final.weight[0])  # 1 where the norm multiplies by 1 + w, else 0
    for key, weight in model.state_dict().items():
        if draw := next((draw for form, draw in _DRAWS.items() if re.search(form, key)), None):
            weight.normal_(*draw)
        elif "norm" in key:
            weight.add_(torch.randn_like(weight), alpha=0.2)
        elif weight.ndim > 1:
            weight.normal_(0.0, weight.shape[-1] ** -0.5)
        if name.startswith("gemma4") and key.endswith("k_norm.weight"):
            weight.mul_(0.25)  # nothing else scales its attention
    # Mixed signs stop a tied model from only ever repeating its last token.
    gain = torch.randn(HIDDEN).sign()
    if name.startswith("gemma"):  # or the embedding, times sqrt(HIDDEN), drowns the layers
        decoder.embed_tokens.weight.div_(4)
        gain *= 4
    final.weight.copy_((final.weight + offset) * gain - offset)


def _as_published(name, weights):
    """With the names, the extra tensors and the packing that published checkpoints have."""
    for key in sorted(weights):
        if name == "gemma3" and key.startswith("vision_tower."):
            weights[key.replace("tower.", "tower.vision_model.")] = weights.pop(key)
        if name.startswith(("qwen3_5", "qwen3_next")) and ".layers.1.self_attn" in key:
            weights[re.sub(r".*layers\.1", "mtp.layers.0", key)] = torch.randn_like(weights[key])
        if name == "gemma4_e" and re.search(r"layers\.[23]\.self_attn\.[kv]_", key):
            unused = key.replace("layers.3", "layers.4").replace("layers.2", "layers.5")
            weights[unused] = torch.randn_like(weights[key])
        if name.endswith("mxfp4") and key.endswith(("gate_up_proj", "down_proj")):
            _, inputs, outputs = weights.pop(key).shape
            groups = (EXPERTS, outputs, inputs // 32)
            weights[f"{key}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            weights[f"{key}_scales"] = torch.randint(120, 124, groups, dtype=torch.uint8)
    return weights
