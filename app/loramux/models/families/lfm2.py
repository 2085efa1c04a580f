"""LFM2 has a short, gated convolution in most layers, and Qwen3's attention in the rest."""

from loramux.models.blocks.mixer_specs import MixerSpec, QkNorm, ShortConvSpec
from loramux.models.blocks.specs import MlpSpec
from loramux.models.families.common import (
    FULL,
    Config,
    attention,
    by_layer_type,
    count_taps,
    require,
    stack,
)
from loramux.models.spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    require(config, "conv_bias", False)
    mixers: dict[str, MixerSpec] = {
        "conv": ShortConvSpec(config.hidden_size, count_taps(config, "conv_L_cache")),
        FULL: attention(config, qk_norm=QkNorm.EACH_HEAD),
    }
    mlp = MlpSpec(_mlp_width(config))
    return stack(config, by_layer_type(config, mixers), mlp, norm_eps=config.norm_eps)


def _mlp_width(config: Config) -> int:
    width: int = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = 2 * width // 3
        if config.block_ffn_dim_multiplier is not None:
            width = int(width * config.block_ffn_dim_multiplier)
            width += -width % config.block_multiple_of
    return width
