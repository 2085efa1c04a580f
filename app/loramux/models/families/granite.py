"""Granite multiplies the embedding, the scores, the branches and the logits by constants."""

from loramux.models.blocks.mixer_specs import AttentionSpec
from loramux.models.blocks.specs import ExpertsSpec, MlpSpec
from loramux.models.families.common import Config, attention_layers, keep_rope, require, stack
from loramux.models.spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    return _stack(config, _attention(config), MlpSpec(config.intermediate_size, config.mlp_bias))


def describe_moe(config: Config) -> ModelSpec:
    experts = ExpertsSpec(
        config.intermediate_size, config.num_local_experts, config.num_experts_per_tok
    )
    return _stack(config, _attention(config), experts)


def describe_granite4(config: Config) -> ModelSpec:
    """Its class also covers the hybrids, whose Mamba layers and experts are refused."""
    mixers = _attention(config)
    require(config, "num_local_experts", 0)
    mixers = keep_rope(mixers, [config.position_embedding_type == "rope"] * len(mixers))
    return _stack(config, mixers, MlpSpec(config.shared_intermediate_size))


def _attention(config: Config) -> list[AttentionSpec]:
    bias, scale = config.attention_bias, config.attention_multiplier
    return attention_layers(config, qkv_bias=bias, output_bias=bias, scale=scale)


def _stack(
    config: Config, mixers: list[AttentionSpec], feed_forward: MlpSpec | ExpertsSpec
) -> ModelSpec:
    return stack(
        config,
        mixers,
        feed_forward,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
