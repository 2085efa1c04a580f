"""Gemma 4 has Gemma 3's layout, and wider heads in the layers without a window.

The small models add per-layer embeddings, and their last layers read earlier ones' keys and values.
The large ones use keys as values, and one has experts beside each MLP.
"""

from dataclasses import replace

from loramux.errors import ModelError
from loramux.models.blocks.layer_spec import NORMS_AROUND, LayerSpec
from loramux.models.blocks.mixer_specs import AttentionSpec, QkNorm
from loramux.models.blocks.specs import ExpertsBesideMlpSpec, ExpertsSpec, LayerInputSpec, MlpSpec
from loramux.models.families.common import (
    FULL,
    SLIDING,
    Config,
    attention,
    by_layer_type,
    find_activation,
    model,
    require,
)
from loramux.models.spec import ModelSpec
from loramux_kernels.interface import QkvLayout


def describe(config: Config) -> ModelSpec:
    require(config, "use_bidirectional_attention", "vision")  # which text never meets
    types = {kind for kind in config.layer_types if kind in (FULL, SLIDING)}
    mixers = by_layer_type(config, {kind: _attention(config, kind) for kind in types})
    layers = [_layer(config, mixer) for mixer in _share_kv(config, mixers)]
    return model(
        config,
        layers,
        lookup_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping or 0.0,
    )


def read_placeholders_as(wrapper: Config) -> dict[int, int]:
    names = ("image_token_id", "video_token_id", "audio_token_id")
    token_ids = (getattr(wrapper, name, None) for name in names)
    return {each: wrapper.text_config.pad_token_id for each in token_ids if each is not None}


def _attention(config: Config, layer_type: str) -> AttentionSpec:
    own = config.per_layer_config[config.layer_types.index(layer_type)]
    is_full = layer_type == FULL
    return attention(
        config,
        layer_type,
        head_dim=own.head_dim,
        num_kv_heads=own.num_key_value_heads,
        window=0 if is_full else config.sliding_window,
        scale=1.0,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=QkNorm.EACH_HEAD,
        norms_values=True,
        layout=QkvLayout.QK if is_full and config.attention_k_eq_v else QkvLayout.QKV,
    )


def _share_kv(config: Config, mixers: list[AttentionSpec]) -> list[AttentionSpec]:
    """Each of the last layers reads the last layer of its own type that stores anything."""
    num_storing = max(len(mixers) - config.num_kv_shared_layers, 0)
    last_storing = {mixer: index for index, mixer in enumerate(mixers[:num_storing])}
    if not last_storing.keys() >= set(mixers):
        raise ModelError("num_kv_shared_layers leaves a type of layer with no keys to read")
    return mixers[:num_storing] + [
        replace(mixer, layout=QkvLayout.Q, kv_layer=last_storing[mixer])
        for mixer in mixers[num_storing:]
    ]


def _layer(config: Config, mixer: AttentionSpec) -> LayerSpec:
    activation = find_activation(config, "hidden_activation")
    is_wide = config.use_double_wide_mlp and mixer.kv_layer is not None
    mlp = MlpSpec(config.intermediate_size * (2 if is_wide else 1), activation=activation)
    layer = LayerSpec(config.hidden_size, mixer, mlp, NORMS_AROUND, has_scalar=True)
    if config.model_type == "gemma4_unified_text":  # whose class has neither of the following
        return layer
    if config.hidden_size_per_layer_input:
        require(config, "vocab_size_per_layer_input", config.vocab_size)
        layer_input = LayerInputSpec(config.hidden_size_per_layer_input, activation)
        layer = replace(layer, layer_input=layer_input)
    if config.enable_moe_block:
        sizes = config.moe_intermediate_size, config.num_experts, config.top_k_experts
        experts = ExpertsSpec(*sizes, scales_shares=True, activation=activation)
        layer = replace(
            layer,
            feed_forward=ExpertsBesideMlpSpec(experts, mlp),
            norm_places=NORMS_AROUND._replace(before_feed_forward=None),
        )
    return layer
