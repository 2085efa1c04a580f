"""A tiny config for each family."""

from tests.zoo.bases import COMMON, EXPERTS, HIDDEN, VOCAB

LOCAL, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
TIED = dict(tie_word_embeddings=True)


def text(model_type, **fields):
    layers = {"num_hidden_layers": len(fields["layer_types"])} if "layer_types" in fields else {}
    return COMMON | layers | fields | {"model_type": model_type}


def wrapper(model_type, inner, vision, **fields):
    outer = dict(model_type=model_type, tie_word_embeddings=inner["tie_word_embeddings"])
    return outer | dict(text_config=inner, vision_config=vision) | fields


_TOWER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2)
_QWEN_TOWER = dict(
    hidden_size=32, intermediate_size=48, depth=1, num_heads=2, patch_size=4, out_hidden_size=HIDDEN
)
_GEMMA4_TOWER = _TOWER | dict(
    num_key_value_heads=2, head_dim=16, patch_size=4, position_embedding_size=16
)
_MROPE = dict(rope_type="default", rope_theta=1e3, mrope_interleaved=True)
_YARN = dict(
    rope_type="yarn", factor=8.0, original_max_position_embeddings=64, beta_fast=32.0, beta_slow=1.0
)
_GEMMA = TIED | dict(head_dim=32, sliding_window=12, hidden_activation="gelu_pytorch_tanh")
_GEMMA3 = _GEMMA | dict(num_hidden_layers=3, sliding_window_pattern=2, query_pre_attn_scalar=20)
_GEMMA4 = _GEMMA | dict(global_head_dim=64, final_logit_softcapping=30.0)
_KEYS_AS_VALUES = dict(
    layer_types=[LOCAL, LOCAL, FULL],
    attention_k_eq_v=True,
    use_bidirectional_attention="vision",
    num_key_value_heads=4,
    num_global_key_value_heads=1,
)
_GPT_OSS = text(  # down_proj is square, as in both published sizes
    "gpt_oss",
    intermediate_size=HIDDEN,
    num_local_experts=EXPERTS,
    num_experts_per_tok=2,
    head_dim=32,
    sliding_window=12,
    swiglu_limit=1.5,
    rope_theta=1e3,
    rope_scaling=_YARN | dict(truncate=False),
)
_DELTA = dict(
    layer_types=[LINEAR, FULL, LINEAR],
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=16,
    linear_value_head_dim=32,
    linear_conv_kernel_dim=4,
)
_QWEN3_5 = _DELTA | dict(
    rope_parameters=_MROPE | dict(mrope_section=[2, 1, 1], partial_rotary_factor=0.25)
)
_SHARED_EXPERT = dict(
    num_experts=EXPERTS,
    num_experts_per_tok=2,
    moe_intermediate_size=48,
    shared_expert_intermediate_size=80,
)
_GRANITE = TIED | dict(
    embedding_multiplier=1.5,
    attention_multiplier=0.125,
    residual_multiplier=0.8,
    logits_scaling=1.25,
)

BASES = {
    "granite": text("granite", **_GRANITE),
    "granite4": text(
        "granitemoehybrid",
        **_GRANITE,
        layer_types=["attention"] * 2,
        position_embedding_type="rope",
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=144,
    ),
    "smollm3": text(
        "smollm3", **TIED, num_hidden_layers=3, no_rope_layers=[1, 0, 1], rope_theta=1e3
    ),
    "olmo2": text("olmo2", rope_theta=1e3),
    "olmo3": text(
        "olmo3", layer_types=[LOCAL, FULL], sliding_window=12, rope_theta=5e5, rope_scaling=_YARN
    ),
    "muse_glimmer": wrapper(
        "muse_glimmer",
        text(
            "muse_glimmer_text",
            num_hidden_layers=3,
            head_dim=32,
            sliding_window=12,
            qk_scale_factor=1.7,
            output_multiplier=0.8,
            post_norm_eps=0.01,
        ),
        _TOWER | dict(patch_size=4, pos_emb_height=4, pos_emb_width=4),
        out_hidden_size=128,
        projector_hidden_size=32,
    ),
    "qwen2_vl": text(
        "qwen2_vl",
        rope_theta=1e3,
        rope_scaling=dict(type="mrope", mrope_section=[2, 3, 3]),
        vision_config=dict(embed_dim=32, hidden_size=HIDDEN, depth=1, num_heads=2, patch_size=4),
    ),
    "qwen2_5_vl": text(  # flat, as it was published
        "qwen2_5_vl",
        rope_theta=1e3,
        rope_scaling=dict(type="mrope", mrope_section=[2, 3, 3]),
        sliding_window=12,
        use_sliding_window=False,
        rms_norm_eps=1e-6,
        vision_config=_QWEN_TOWER | dict(fullatt_block_indexes=[0]),
    ),
    "qwen3_vl": wrapper(
        "qwen3_vl",
        text(
            "qwen3_vl_text",
            **TIED,
            head_dim=32,
            rope_scaling=_MROPE | dict(mrope_section=[6, 5, 5]),
        ),
        _QWEN_TOWER | dict(deepstack_visual_indexes=[0]),
    ),
    "mistral3": wrapper(
        "mistral3",
        text(
            "ministral3",
            head_dim=32,
            rope_parameters=_YARN
            | dict(
                rope_theta=1e3,
                factor=32.0,
                original_max_position_embeddings=16,
                mscale=1.0,
                mscale_all_dim=1.0,
                llama_4_scaling_beta=0.3,
            ),
        ),
        _TOWER | dict(model_type="pixtral", head_dim=16, image_size=16, patch_size=4),
    ),
    "gemma2": text(
        "gemma2",
        **_GEMMA,
        query_pre_attn_scalar=20,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=30.0,
    ),
    "gemma3_text": text(
        "gemma3_text", **_GEMMA3, num_key_value_heads=1, rope_theta=1e4, rope_local_base_freq=1e2
    ),
    "gemma3": wrapper(  # both thetas are left to transformers' defaults
        "gemma3",
        text("gemma3_text", **_GEMMA3, rope_scaling=dict(rope_type="linear", factor=8.0)),
        _TOWER
        | dict(
            model_type="siglip_vision_model", image_size=16, patch_size=4, vision_use_head=False
        ),
        mm_tokens_per_image=4,
    ),
    "gemma4_e": wrapper(  # as E2B: layers 4 and 5 read the keys and values of layers 3 and 2
        "gemma4",
        text(
            "gemma4_text",
            **_GEMMA4,
            layer_types=[LOCAL, FULL, FULL, LOCAL, LOCAL, FULL],
            num_kv_shared_layers=2,
            use_double_wide_mlp=True,
            hidden_size_per_layer_input=16,
            vocab_size_per_layer_input=VOCAB,
        ),
        _GEMMA4_TOWER | dict(use_clipped_linears=True),
        audio_config=dict(
            hidden_size=32, num_hidden_layers=1, num_attention_heads=2, output_proj_dims=32
        ),
    ),
    "gemma4_moe": wrapper(  # as 26B-A4B
        "gemma4",
        text(
            "gemma4_text",
            **_GEMMA4,
            **_KEYS_AS_VALUES,
            hidden_size_per_layer_input=0,
            enable_moe_block=True,
            num_experts=EXPERTS,
            top_k_experts=2,
            moe_intermediate_size=48,
        ),
        _GEMMA4_TOWER,
    ),
    "gemma4_unified": wrapper(  # as 12B, whose decoder is that of 31B
        "gemma4_unified",
        text("gemma4_unified_text", **_GEMMA4, **_KEYS_AS_VALUES),
        dict(patch_size=2, mm_embed_dim=32, mm_posemb_size=16, output_proj_dims=32),
        audio_config=dict(audio_embed_dim=32),
    ),
    "gpt_oss": _GPT_OSS,
    "gpt_oss_mxfp4": _GPT_OSS,
    "qwen3_5": wrapper("qwen3_5", text("qwen3_5_text", **_QWEN3_5, **TIED), _QWEN_TOWER),
    "qwen3_5_moe": wrapper(
        "qwen3_5_moe", text("qwen3_5_moe_text", **_QWEN3_5, **_SHARED_EXPERT), _QWEN_TOWER
    ),
    "qwen3_next": text(
        "qwen3_next", **_DELTA, **_SHARED_EXPERT, rope_theta=1e3, partial_rotary_factor=0.25
    ),
    "lfm2": text(
        "lfm2", **TIED, layer_types=["conv", FULL, "conv"], block_ff_dim=200, block_multiple_of=16
    ),
}
# Variants that take no path of their own through the engine. `make test` leaves them out.
VARIANTS = {
    "granite",
    "olmo2",
    "qwen2_vl",
    "qwen2_5_vl",
    "gemma3_text",
    "gemma4_unified",
    "gpt_oss",
    "qwen3_5_moe",
}
