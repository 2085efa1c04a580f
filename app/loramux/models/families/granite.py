"""Granite multiplies the embedding, the scores, the branches and the logits by constants."""

from loramux.models.blocks.specs import ExpertsSpec
from loramux.models.families.common import Config, attention_layers, stack
from loramux.models.spec import ModelSpec


def describe_moe(config: Config) -> ModelSpec:
    bias, scale = config.attention_bias, config.attention_multiplier
    return stack(
        config,
        attention_layers(config, qkv_bias=bias, output_bias=bias, scale=scale),
        ExpertsSpec(config.intermediate_size, config.num_local_experts, config.num_experts_per_tok),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
