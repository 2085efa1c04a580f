"""From the module paths in checkpoints and adapters to sites, for transformers 4 and 5."""

import re

from loramux.models import spec
from loramux.models.spec import Site

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm", "sinks")
_MLP = ("gate_proj", "up_proj", "down_proj")
_NUMBERED_MLP = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_DELTA_NET = (*(f"in_proj_{part}" for part in "qkvzba"), "out_proj", "A_log", "dt_bias")
_SHORT_CONV = ("in_proj_B", "in_proj_C", "in_proj_x")
_OF_THE_LAYER = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_1",
    "post_feedforward_layernorm_2",
    "per_layer_input_gate",
    "per_layer_projection",
    "post_per_layer_input_norm",
    "layer_scalar",
)

_OUTSIDE_LAYERS = {
    "lm_head": spec.HEAD,
    "model.embed_tokens": spec.EMBEDDING,
    "model.norm": spec.FINAL_NORM,
    "model.embedding_norm": spec.FINAL_NORM,
    "model.embed_tokens_per_layer": spec.LAYER_INPUT_TABLE,
    "model.per_layer_model_projection": spec.LAYER_INPUT_PROJECTION,
    "model.per_layer_projection_norm": spec.LAYER_INPUT_NORM,
}

# A stacked module holds the rows of several sites, in the order given.
_INSIDE_LAYER: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in _OF_THE_LAYER},
    **{f"self_attn.{name}": (name,) for name in _ATTENTION},
    **{f"mlp.{name}": (name,) for name in _MLP},
    "self_attn.qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "self_attn.gate_proj": ("attention_gate",),
    "mlp.gate_up_proj": ("gate_proj", "up_proj"),
    "shared_mlp.input_linear": ("gate_proj", "up_proj"),
    "shared_mlp.output_linear": ("down_proj",),
    # Beside experts
    "mlp.gate": ("router",),
    "mlp.router": ("router",),
    "mlp.router.linear": ("router",),
    "block_sparse_moe.gate": ("router",),
    "block_sparse_moe.router": ("router",),
    "block_sparse_moe.router.layer": ("router",),
    "router.proj": ("router",),
    "router.scale": ("router_scale",),
    "router.per_expert_scale": ("per_expert_scale",),
    "mlp.shared_expert_gate": ("shared_expert_gate",),
    **{f"mlp.shared_expert.{name}": (name,) for name in _MLP},
    # Delta nets
    **{f"linear_attn.{name}": (name,) for name in _DELTA_NET},
    "linear_attn.in_proj_qkv": ("in_proj_q", "in_proj_k", "in_proj_v"),
    "linear_attn.in_proj_qkvz": ("in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z"),
    "linear_attn.in_proj_ba": ("in_proj_b", "in_proj_a"),
    "linear_attn.conv1d": ("conv",),
    "linear_attn.norm": ("gated_norm",),
    # LFM2
    **{f"conv.{name}": (name,) for name in (*_SHORT_CONV, "out_proj", "conv")},
    **{f"feed_forward.{number}": (name,) for number, name in _NUMBERED_MLP.items()},
    "conv.in_proj": _SHORT_CONV,
    "operator_norm": ("input_layernorm",),
    "ffn_norm": ("post_attention_layernorm",),
    "self_attn.out_proj": ("o_proj",),
    "self_attn.q_layernorm": ("q_norm",),
    "self_attn.k_layernorm": ("k_norm",),
}
_ONE_EXPERT = _NUMBERED_MLP | {name: name for name in _MLP}
_ALL_EXPERTS = {
    "experts.gate_up_proj": ("gate_proj", "up_proj"),
    "experts.down_proj": ("down_proj",),
    "input_linear": ("gate_proj", "up_proj"),
    "output_linear": ("down_proj",),
}

_LAYER = r"model\.layers\.(\d{1,6})\."
_MOE_BLOCK = _LAYER + r"(?:(?:mlp|block_sparse_moe)\.|(?=experts\.))"
# An adapter's keys follow the class that was trained, which need not be the checkpoint's.
_WRAPPED = re.compile(r"^(model\.)language_model\.|^language_model\.(?=model\.|lm_head)")
_TOWER = re.compile(
    r"(model\.)?(visual|multi_modal_projector|(vision|audio)_tower|embed_(vision|audio)"
    r"|vision_(embedder|adapter|projection))\."
)


def module_sites(path: str) -> tuple[Site, ...]:
    """The sites whose rows make up the 1-D or 2-D weight at `path`; none if the path is unknown."""
    path = _WRAPPED.sub(r"\1", path)
    if path in _OUTSIDE_LAYERS:
        return (_OUTSIDE_LAYERS[path],)
    if found := re.fullmatch(_MOE_BLOCK + r"experts\.(\d{1,6})\.(\w+)", path):
        name = _ONE_EXPERT.get(found[3])
        return (Site(name, int(found[1]), int(found[2])),) if name else ()
    if found := re.fullmatch(_MOE_BLOCK + r"(experts\.\w+)s\.(\d{1,6})", path):  # Unsloth's
        names = _ALL_EXPERTS.get(found[2], ())
        return tuple(Site(name, int(found[1]), int(found[3])) for name in names)
    if found := re.fullmatch(_LAYER + r"(.+)", path):
        return tuple(Site(name, int(found[1])) for name in _INSIDE_LAYER.get(found[2], ()))
    return ()


def fused_expert_sites(path: str) -> tuple[Site, ...]:
    """The same for a 3-D weight that holds every expert. The sites' `expert` is left unset."""
    if found := re.fullmatch(_MOE_BLOCK + r"(.+)", _WRAPPED.sub(r"\1", path)):
        return tuple(Site(name, int(found[1])) for name in _ALL_EXPERTS.get(found[2], ()))
    return ()


def module_path(site: Site) -> str:
    """A path that leads to this site alone."""
    if site.layer is None:
        return next(path for path, own in _OUTSIDE_LAYERS.items() if own == site)
    if site.expert is not None:
        return f"model.layers.{site.layer}.mlp.experts.{site.expert}.{site.name}"
    path = next(path for path, names in _INSIDE_LAYER.items() if names == (site.name,))
    return f"model.layers.{site.layer}.{path}"


def is_in_tower(key: str) -> bool:
    """Whether a tensor is of a multimodal model's part for images or sound, which text skips."""
    return _TOWER.match(key) is not None


def is_needed(key: str) -> bool:
    """False for a checkpoint's towers, and for its layers that draft tokens."""
    return not is_in_tower(key) and not key.startswith("mtp.")
