"""The config fields that most families spell alike. What changes the maths is used or refused."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from loramux.errors import ModelError
from loramux.models.blocks.layer_spec import NORMS_BEFORE, LayerSpec, NormPlaces
from loramux.models.blocks.mixer_specs import AttentionSpec, MixerSpec
from loramux.models.blocks.specs import FeedForwardSpec
from loramux.models.rope import SCALING_RULES, RopeSpec
from loramux.models.spec import ModelSpec
from loramux_kernels.operands import GELU_TANH, SILU, Activation

Config = Any
"""A transformers config, with its class's defaults filled in."""

Mixer = TypeVar("Mixer", bound=MixerSpec)

FULL, SLIDING = "full_attention", "sliding_attention"
_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}


def require(config: Config, field: str, *implemented: object) -> None:
    """Refuse a value whose maths no block has. A field that is absent or null is at its default."""
    value = getattr(config, field, None)
    if value is not None and value not in implemented:
        raise ModelError(f"{field}={value!r} is not supported, only {implemented[0]!r}")


def find_activation(config: Config, field: str) -> Activation:
    name = getattr(config, field)
    if name not in _ACTIVATIONS:
        raise ModelError(f"{field}={name!r} is not supported, only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def count_taps(config: Config, field: str) -> int:
    num_taps = int(getattr(config, field))
    if num_taps < 2:
        raise ModelError(f"{field}={num_taps} is not supported, only 2 or more")
    return num_taps


def attention(
    config: Config, layer_type: str = FULL, *, partial_rotary: bool = False, **fields: Any
) -> AttentionSpec:
    """Layers of one type. `fields` take the place of what the config's usual fields imply."""
    require(config, "is_causal", True)
    head_dim = fields.get("head_dim") or getattr(config, "head_dim", None)
    head_dim = head_dim or config.hidden_size // config.num_attention_heads
    num_kv_heads = fields.get("num_kv_heads") or config.num_key_value_heads
    usual = {
        "num_heads": config.num_attention_heads,
        "num_kv_heads": num_kv_heads or config.num_attention_heads,
        "head_dim": head_dim,
        "scale": head_dim**-0.5,
        "rope": _describe_rope(config, layer_type, head_dim, partial_rotary),
    }
    return AttentionSpec(**usual | fields)


def attention_layers(
    config: Config, *, window: int | None = None, **fields: Any
) -> list[AttentionSpec]:
    """One for each layer. `window` applies where `layer_types` says so, or else everywhere."""
    full = attention(config, FULL, **fields)
    sliding = attention(config, SLIDING, **fields) if SLIDING in config.rope_parameters else full
    sliding = replace(sliding, window=window or 0)
    if not getattr(config, "layer_types", None):
        return [sliding] * int(config.num_hidden_layers)
    return by_layer_type(config, {FULL: full, SLIDING: sliding, "attention": full})


def by_layer_type(config: Config, mixers: Mapping[str, Mixer]) -> list[Mixer]:
    if unknown := [kind for kind in config.layer_types if kind not in mixers]:
        raise ModelError(f"layer_types holds {unknown[0]!r}, which is not supported")
    return [mixers[kind] for kind in config.layer_types]


def keep_rope(mixers: list[AttentionSpec], has_rope: Iterable[object]) -> list[AttentionSpec]:
    """Switch RoPE off in each layer whose entry in `has_rope` is false."""
    off = mixers[0].rope.switched_off()
    # transformers lets the config's list be the longer one.
    pairs = list(zip(mixers, has_rope, strict=False))
    if len(pairs) < len(mixers):
        raise ModelError(f"config.json says of only {len(pairs)} layers whether they have RoPE")
    return [mixer if keeps else replace(mixer, rope=off) for mixer, keeps in pairs]


def stack(
    config: Config,
    mixers: Sequence[MixerSpec],
    feed_forward: FeedForwardSpec,
    norm_places: NormPlaces = NORMS_BEFORE,
    **fields: Any,
) -> ModelSpec:
    """A model in which every layer has the same feed-forward block."""
    if hasattr(type(config), "hidden_act"):  # or else transformers ignores it too
        require(config, "hidden_act", "silu", "swish")  # two names for one function
    layers = {
        mixer: LayerSpec(config.hidden_size, mixer, feed_forward, norm_places) for mixer in mixers
    }
    return model(config, [layers[mixer] for mixer in mixers], **fields)


def model(config: Config, layers: Sequence[LayerSpec], **fields: Any) -> ModelSpec:
    ropes = [layer.mixer.rope for layer in layers if isinstance(layer.mixer, AttentionSpec)]
    if not ropes:
        raise ModelError("layer_types holds no attention layer, which is not supported")
    usual = {
        "model_type": config.model_type,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "layers": tuple(layers),
        "max_positions": max(rope.max_positions for rope in ropes),
        "norm_eps": getattr(config, "rms_norm_eps", None),
        "tied_head": getattr(config, "tie_word_embeddings", False),
        "pad_token_id": getattr(config, "pad_token_id", None),
        "checkpoint_dtype": str(config.dtype).removeprefix("torch."),
    }
    return ModelSpec(**usual | fields)


def _describe_rope(
    config: Config, layer_type: str, head_dim: int, partial_rotary: bool
) -> RopeSpec:
    rope = dict(config.rope_parameters.get(layer_type) or config.rope_parameters)
    if rope.get("rope_type") not in SCALING_RULES:
        raise ModelError(
            f"rope_type={rope.get('rope_type')!r} is not supported, only {', '.join(SCALING_RULES)}"
        )
    fraction = rope.get("partial_rotary_factor", 1.0)
    if rope["rope_type"] == "proportional":
        fraction = 1.0  # that rule applies it
    if fraction != 1.0 and not partial_rotary:
        raise ModelError(f"partial_rotary_factor is not supported for {config.model_type}")
    if config.model_type != "ministral3":
        rope.pop("llama_4_scaling_beta", None)  # which only Ministral 3's class reads
    max_positions = config.max_position_embeddings
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        stretched = int(rope["original_max_position_embeddings"] * rope["factor"])
        max_positions = max(max_positions, stretched)
    return RopeSpec(rope, int(head_dim * fraction), max_positions)
