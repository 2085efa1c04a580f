"""Muse Glimmer has Gemma 2's norms, gated attention, and no RoPE in its layers without a window."""

from loramux.errors import ModelError
from loramux.models.blocks.layer_spec import NORMS_AROUND
from loramux.models.blocks.mixer_specs import QkNorm
from loramux.models.blocks.specs import MlpSpec
from loramux.models.families.common import (
    Config,
    attention_layers,
    find_activation,
    keep_rope,
    stack,
)
from loramux.models.spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    if not set(config.layer_rope_theta) <= {0, config.rope_parameters["rope_theta"]}:
        raise ModelError("layer_rope_theta is supported only with 0 or rope_theta for each layer")
    mixers = attention_layers(
        config,
        window=config.sliding_window,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=QkNorm.UNWEIGHTED,
        scale=config.qk_scale_factor * config.head_dim**-0.5,
        has_gate_layer=True,
    )
    return stack(
        config,
        keep_rope(mixers, config.layer_rope_theta),
        MlpSpec(config.intermediate_size, activation=find_activation(config, "hidden_activation")),
        NORMS_AROUND,
        norm_offset=1.0,
        norm_after_eps=config.post_norm_eps,
        normalizes_lookup=True,
        logit_scale=config.output_multiplier,
        logit_cap=config.final_logit_softcapping,
    )
