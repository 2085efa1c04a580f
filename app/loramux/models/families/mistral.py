"""Mistral is Llama with a sliding window, and Mixtral is Mistral with experts.

Ministral 3 also sharpens its queries far into a sequence, which `RopeSpec` carries.
"""

from loramux.models.blocks.specs import ExpertsSpec, MlpSpec
from loramux.models.families.common import Config, attention_layers, stack
from loramux.models.spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    mixers = attention_layers(config, window=config.sliding_window)
    return stack(config, mixers, MlpSpec(config.intermediate_size))


def describe_mixtral(config: Config) -> ModelSpec:
    experts = ExpertsSpec(
        config.intermediate_size, config.num_local_experts, config.num_experts_per_tok
    )
    return stack(config, attention_layers(config, window=config.sliding_window), experts)
