"""Gemma 2 and 3 have a norm on both sides of each block, and a window in most layers."""

from typing import Any

from loramux.models.blocks.layer_spec import NORMS_AROUND
from loramux.models.blocks.mixer_specs import QkNorm
from loramux.models.blocks.specs import MlpSpec
from loramux.models.families.common import Config, attention_layers, find_activation, require, stack
from loramux.models.spec import ModelSpec


def describe_gemma2(config: Config) -> ModelSpec:
    return _describe(config, soft_cap=config.attn_logit_softcapping or 0.0)


def describe_gemma3(config: Config) -> ModelSpec:
    # Its config has both fields, and its classes do not agree on whether to apply them.
    require(config, "attn_logit_softcapping", None)
    require(config, "final_logit_softcapping", None)
    return _describe(config, qk_norm=QkNorm.EACH_HEAD)


def _describe(config: Config, **attention: Any) -> ModelSpec:
    require(config, "use_bidirectional_attention", False)
    mixers = attention_layers(
        config,
        window=config.sliding_window,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        scale=config.query_pre_attn_scalar**-0.5,
        **attention,
    )
    return stack(
        config,
        mixers,
        MlpSpec(config.intermediate_size, activation=find_activation(config, "hidden_activation")),
        NORMS_AROUND,
        norm_offset=1.0,
        final_norm_offset=1.0,
        lookup_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping or 0.0,
    )
