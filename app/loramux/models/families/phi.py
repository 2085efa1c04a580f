"""Phi-3 may rotate only part of each head. Its files stack q, k and v, and gate and up."""

from loramux.models.blocks.specs import MlpSpec
from loramux.models.families.common import Config, attention_layers, stack
from loramux.models.spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    mixers = attention_layers(config, window=config.sliding_window, partial_rotary=True)
    return stack(config, mixers, MlpSpec(config.intermediate_size))
