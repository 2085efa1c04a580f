"""Llama, and the models that use its class, such as SmolLM2. SmolLM3 drops RoPE in some layers."""

from loramux.models.blocks.specs import MlpSpec
from loramux.models.families.common import Config, attention_layers, keep_rope, stack
from loramux.models.spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    bias = config.attention_bias
    mixers = attention_layers(config, qkv_bias=bias, output_bias=bias)
    return stack(config, mixers, MlpSpec(config.intermediate_size, bool(config.mlp_bias)))


def describe_smollm3(config: Config) -> ModelSpec:
    bias = config.attention_bias
    mixers = attention_layers(config, window=config.sliding_window, qkv_bias=bias, output_bias=bias)
    mixers = keep_rope(mixers, config.no_rope_layers)  # despite its name, 1 means RoPE
    return stack(config, mixers, MlpSpec(config.intermediate_size, config.mlp_bias))
