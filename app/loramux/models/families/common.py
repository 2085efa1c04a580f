"""The config fields that most families spell alike. What changes the maths is used or refused."""

from typing import Any

from loramux.errors import ModelError
from loramux.models.blocks.specs import AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec
from loramux.models.rope import SCALING_RULES, RopeSpec
from loramux.models.spec import ModelSpec

Config = Any
"""A transformers config, with its class's defaults filled in."""


def require(config: Config, field: str, *implemented: object) -> None:
    """Refuse a value whose maths no block has. A field that is absent or null is at its default."""
    value = getattr(config, field, None)
    if value is not None and value not in implemented:
        raise ModelError(f"{field}={value!r} is not supported, only {implemented[0]!r}")


def attention_layers(
    config: Config, *, window: int | None = None, partial_rotary: bool = False, **fields: Any
) -> list[AttentionSpec]:
    """One for each layer. `window` applies where `layer_types` says so, or else everywhere."""
    require(config, "is_causal", True)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    fields = {
        "num_heads": config.num_attention_heads,
        "num_kv_heads": config.num_key_value_heads or config.num_attention_heads,
        "head_dim": head_dim,
        "scale": head_dim**-0.5,
        "rope": _describe_rope(config, head_dim, partial_rotary),
        **fields,
    }
    by_type = {
        "full_attention": AttentionSpec(**fields),
        "sliding_attention": AttentionSpec(**fields, window=window or 0),
    }
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := [kind for kind in types if kind not in by_type]:
        raise ModelError(f"layer_types holds {unknown[0]!r}, which is not supported")
    return [by_type[kind] for kind in types]


def stack(
    config: Config,
    mixers: list[AttentionSpec],
    feed_forward: MlpSpec | ExpertsSpec,
    **scales: float,
) -> ModelSpec:
    """A model in which every layer has the same feed-forward block."""
    require(config, "hidden_act", "silu", "swish")  # two names for one function
    layers = {mixer: LayerSpec(config.hidden_size, mixer, feed_forward) for mixer in mixers}
    return ModelSpec(
        model_type=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(layers[mixer] for mixer in mixers),
        max_positions=mixers[0].rope.max_positions,
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        checkpoint_dtype=str(config.dtype).removeprefix("torch."),
        **scales,
    )


def _describe_rope(config: Config, head_dim: int, partial_rotary: bool) -> RopeSpec:
    rope = dict(config.rope_parameters)
    if rope.get("rope_type") not in SCALING_RULES:
        raise ModelError(
            f"rope_type={rope.get('rope_type')!r} is not supported, only {', '.join(SCALING_RULES)}"
        )
    fraction = rope.get("partial_rotary_factor", 1.0)
    if fraction != 1.0 and not partial_rotary:
        raise ModelError(f"partial_rotary_factor is not supported for {config.model_type}")
    max_positions = config.max_position_embeddings
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        stretched = int(rope["original_max_position_embeddings"] * rope["factor"])
        max_positions = max(max_positions, stretched)
    return RopeSpec(rope, int(head_dim * fraction), max_positions)
