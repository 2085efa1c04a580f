"""gpt-oss has attention sinks, a short window in every other layer, and experts with biases."""

from loramux.models.blocks.specs import ExpertsSpec
from loramux.models.families.common import Config, attention_layers, stack
from loramux.models.spec import ModelSpec
from loramux_kernels.operands import Activation


def describe(config: Config) -> ModelSpec:
    bias = config.attention_bias
    mixers = attention_layers(
        config, window=config.sliding_window, qkv_bias=bias, output_bias=bias, has_sinks=True
    )
    sharpness = getattr(config, "swiglu_alpha", 1.702)  # older transformers has them as constants
    limit = getattr(config, "swiglu_limit", 7.0)
    experts = ExpertsSpec(
        config.intermediate_size,
        config.num_local_experts,
        config.num_experts_per_tok,
        has_bias=True,
        activation=Activation("silu", float(sharpness), float(limit)),
        is_stored_transposed=True,
    )
    return stack(config, mixers, experts)
