"""Llama, and the models that use its class, such as SmolLM2."""

from loramux.models.blocks.specs import MlpSpec
from loramux.models.families.common import Config, attention_layers, stack
from loramux.models.spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    bias = config.attention_bias
    mixers = attention_layers(config, qkv_bias=bias, output_bias=bias)
    return stack(config, mixers, MlpSpec(config.intermediate_size, bool(config.mlp_bias)))
