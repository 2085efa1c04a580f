"""Qwen3.5 and Qwen3-Next have a gated delta net in most layers, and gated attention in the rest.

Their files differ in how they stack the delta net's projections, which `models/names.py` knows.
"""

from loramux.errors import ModelError
from loramux.models.blocks.mixer_specs import DeltaNetSpec, MixerSpec, QkNorm
from loramux.models.blocks.specs import ExpertsSpec, FeedForwardSpec, MlpSpec, SharedExpertSpec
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
from loramux_kernels.interface import DeltaHeads, QkvLayout


def describe(config: Config) -> ModelSpec:
    return _stack(config, MlpSpec(config.intermediate_size))


def describe_moe(config: Config, normalizes_shares: bool = True) -> ModelSpec:
    sizes = config.moe_intermediate_size, config.num_experts, config.num_experts_per_tok
    shared = MlpSpec(config.shared_expert_intermediate_size)
    return _stack(config, SharedExpertSpec(ExpertsSpec(*sizes, normalizes_shares), shared))


def describe_next(config: Config) -> ModelSpec:
    require(config, "decoder_sparse_step", 1)
    require(config, "mlp_only_layers", [])
    return describe_moe(config, config.norm_topk_prob)


def _stack(config: Config, feed_forward: FeedForwardSpec) -> ModelSpec:
    require(config, "attn_output_gate", True)
    require(config, "output_gate_type", "swish", "silu")  # the delta net's
    heads = DeltaHeads(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
    )
    if heads.num_value_heads % heads.num_key_heads:
        raise ModelError("linear_num_value_heads is not a multiple of linear_num_key_heads")
    mixers: dict[str, MixerSpec] = {
        "linear_attention": DeltaNetSpec(heads, count_taps(config, "linear_conv_kernel_dim")),
        FULL: attention(
            config,
            partial_rotary=True,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=QkNorm.EACH_HEAD,
            layout=QkvLayout.GATED_QKV,
        ),
    }
    return stack(
        config, by_layer_type(config, mixers), feed_forward, norm_offset=1.0, final_norm_offset=1.0
    )
