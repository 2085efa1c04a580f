"""The adapters of each base: the forms that all get, and those that its family invites."""

import re

import torch

from tests.zoo import edits
from tests.zoo.bases import EXPERTS
from tests.zoo.cases import ALL, DOWN, FUSED, GROWN, IN, MARKED, MLP, OUT, Case, on

QKVO = ("q_proj", "k_proj", "v_proj", "o_proj")
DELTA_NET = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")
_PLAIN_PREFIX = edits.rename(r"model\.language_model\.", "model.")
_OLDER_PREFIX = edits.rename(r"model\.language_model\.", "language_model.model.")


def _in_text_layers(*names, **options):
    """A regex, as axolotl and unsloth write one to keep out of the towers."""
    prefix = r"(model|.*language_model)\.layers\..*"
    return dict(target_modules=rf"{prefix}\.({'|'.join(names)})", **options)


@edits.change_tensors
def _add_dead_pairs(tensors):
    """On the k_proj and v_proj that layer 4 has in the checkpoint and never uses."""
    keys = [key for key in tensors if re.search(r"layers\.3\.self_attn\.[kv]_proj", key)]
    dead = {key.replace("layers.3", "layers.4"): torch.randn_like(tensors[key]) for key in keys}
    return tensors | dead


@edits.change_tensors
def _split_qkv(tensors):
    """The same in_proj_qkv deltas as Tinker writes them: three pairs, each with its own A."""
    for a in [key for key in tensors if "in_proj_qkv.lora_A" in key]:
        b = a.replace("lora_A", "lora_B")
        down, ups = tensors.pop(a), tensors.pop(b).split([32, 32, 192])
        for shift, (part, up) in enumerate(zip("qkv", ups, strict=True)):
            tensors[a.replace("qkv", part)] = down.roll(shift, 0)
            tensors[b.replace("qkv", part)] = up.roll(shift, 1)
    return tensors


@edits.change_tensors
def _split_experts(tensors):
    """The same deltas as Unsloth writes them: a pair for each expert."""
    for a in [key for key in tensors if re.search(r"experts\..*lora_A", key)]:
        down, up = tensors.pop(a), tensors.pop(a.replace("lora_A", "lora_B"))
        name = "gate_up_projs" if "base_layer" in a else "down_projs"
        for expert, own in enumerate(down.chunk(EXPERTS)):
            stem = f"{a.partition('.experts.')[0]}.experts.{name}.{expert}"
            tensors[f"{stem}.lora_A.weight"] = own.clone()
            tensors[f"{stem}.lora_B.weight"] = up[:, expert::EXPERTS].contiguous()
    return tensors


def _saving(*modules, **options):
    return dict(options=_in_text_layers("q_proj", modules_to_save=list(modules), **options))


_EVERY_TEXT_LINEAR = _in_text_layers(*QKVO, *MLP)
_EXPERTS = {"experts": dict(options=ALL | FUSED)}
_OWN_FORMS = {
    "olmo2": {"saved_norms": _saving("q_norm", "k_norm", "post_feedforward_layernorm")},
    "muse_glimmer": {
        "gates": dict(options=_in_text_layers("gate_proj")),  # one in attention, one in the MLP
        "added_tokens": _saving(IN, OUT, **GROWN),
    },
    "qwen2_5_vl": {"older_prefix": dict(options=on(*QKVO), disguise=_PLAIN_PREFIX)},
    "mistral3": {"older_prefix": dict(options=_EVERY_TEXT_LINEAR, disguise=_OLDER_PREFIX)},
    "gemma2": {
        "saved_norms": _saving("post_feedforward_layernorm", "norm"),
        "added_tokens": _saving(IN, OUT, **GROWN),
    },
    "gemma3_text": {
        "trained_tokens": dict(options=dict(trainable_token_indices=MARKED)),
        "embedding_dora": dict(options=on(IN, *MLP, use_dora=True)),
        "added_tokens": _saving(IN, OUT, **GROWN),
    },
    "gemma3": {"older_prefix": dict(options=_EVERY_TEXT_LINEAR, disguise=_OLDER_PREFIX)},
    "gemma4_e": {
        "per_layer": dict(
            options=on("per_layer_input_gate", "per_layer_projection", "per_layer_model_projection")
        ),
        "dead_pairs": dict(options=_in_text_layers("k_proj", "v_proj"), edit=_add_dead_pairs),
        "saved_norms": _saving("per_layer_projection_norm", "q_norm", "post_per_layer_input_norm"),
    },
    "gemma4_moe": {
        "experts": dict(options=_in_text_layers("q_proj") | FUSED),
        "saved_norms": _saving("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1"),
    },
    "gpt_oss": _EXPERTS
    | {
        "split_experts": dict(options=ALL | FUSED, disguise=_split_experts),
        # One layer's square weight, from a PEFT that transposed the factors of every other family.
        "older_peft": dict(
            options=on(target_parameters=[f"1.mlp.{DOWN}"]),
            edit=edits.set_config(peft_version="0.18.1"),
        ),
    },
    "gpt_oss_mxfp4": _EXPERTS,
    "qwen3_5": {
        "text_class": dict(options=on(*QKVO, *MLP, *DELTA_NET), disguise=_PLAIN_PREFIX),
        "split_qkv": dict(options=on(*DELTA_NET), disguise=_split_qkv),
        "activated": dict(options=on(*DELTA_NET, alora_invocation_tokens=MARKED)),
        "saved_norms": _saving("linear_attn.norm", "k_norm"),
    },
    "qwen3_5_moe": {"experts": dict(options=on(*MLP, "shared_expert_gate") | FUSED)},
    "qwen3_next": {
        "delta_net": dict(options=on("in_proj_qkvz", "in_proj_ba")),
        "dora": dict(options=on("in_proj_qkvz", "in_proj_ba", "out_proj", use_dora=True)),
    },
    "lfm2": {"convolutions": dict(options=on("conv.in_proj", "conv.out_proj"))},
}


def list_cases(base):
    """The first adapts every linear layer, a wrapper's towers included."""
    forms = {
        "all_linear": dict(options=ALL),
        "attention": dict(options=_in_text_layers(*QKVO)),
        "dora": dict(options=ALL | dict(use_dora=True)),
        "activated": dict(options=_in_text_layers(*QKVO, alora_invocation_tokens=MARKED)),
        "tables": dict(options=on(IN, OUT)),
    }
    forms |= _OWN_FORMS.get(base, {})
    return [Case(f"{base}_{name}", base, **fields) for name, fields in forms.items() if fields]
