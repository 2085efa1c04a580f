"""Qwen2 has biases on q, k and v. Qwen3 has a norm on each query and key head instead.

Their VL models wrap them. On text, the three axes of their M-RoPE agree, so it is plain.
"""

from loramux.models.blocks.mixer_specs import AttentionSpec, QkNorm
from loramux.models.blocks.specs import ExpertsSpec, MlpSpec
from loramux.models.families.common import Config, attention_layers, require, stack
from loramux.models.spec import ModelSpec


def describe_qwen2(config: Config) -> ModelSpec:
    mixers = attention_layers(config, window=config.sliding_window, qkv_bias=True)
    return stack(config, mixers, MlpSpec(config.intermediate_size))


def describe_qwen3(config: Config) -> ModelSpec:
    return stack(config, _qwen3_attention(config), MlpSpec(config.intermediate_size))


def describe_qwen3_moe(config: Config) -> ModelSpec:
    require(config, "decoder_sparse_step", 1)
    require(config, "mlp_only_layers", [])
    experts = ExpertsSpec(
        config.moe_intermediate_size,
        config.num_experts,
        config.num_experts_per_tok,
        normalizes_shares=config.norm_topk_prob,
    )
    return stack(config, _qwen3_attention(config), experts)


def _qwen3_attention(config: Config) -> list[AttentionSpec]:
    bias = config.attention_bias
    window = config.sliding_window if hasattr(type(config), "sliding_window") else None
    return attention_layers(
        config, window=window, qkv_bias=bias, output_bias=bias, qk_norm=QkNorm.EACH_HEAD
    )
