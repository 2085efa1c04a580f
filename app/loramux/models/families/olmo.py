"""OLMo 2 and 3 normalise each block's result and not its input, and all their heads as one."""

from loramux.models.blocks.layer_spec import NORMS_AFTER
from loramux.models.blocks.mixer_specs import QkNorm
from loramux.models.blocks.specs import MlpSpec
from loramux.models.families.common import Config, attention_layers, stack
from loramux.models.spec import ModelSpec


def describe_olmo2(config: Config, window: int | None = None) -> ModelSpec:
    bias = config.attention_bias
    mixers = attention_layers(
        config, window=window, qkv_bias=bias, output_bias=bias, qk_norm=QkNorm.ALL_HEADS
    )
    return stack(config, mixers, MlpSpec(config.intermediate_size), NORMS_AFTER)


def describe_olmo3(config: Config) -> ModelSpec:
    return describe_olmo2(config, config.sliding_window)
