"""The model families, as the ways in which each departs from Llama."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """One row of the table. A string names the config field that holds the value."""

    architecture: str
    qkv_bias: bool | str = False
    output_bias: bool | str = False
    mlp_bias: bool | str = False
    qk_norm: bool = False
    sliding_window: str | None = None
    partial_rotary: bool = False
    intermediate_size: str = "intermediate_size"
    num_experts: str | None = None
    normalize_routing: bool | str = True
    multipliers: bool = False
    """Granite's four constants, on the embedding, attention, residual branches and logits."""
    fixed_options: tuple[tuple[str, object], ...] = ()
    """Options that change the maths, with the only value that is implemented."""


FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        mlp_bias="mlp_bias",
    ),
    "mistral": Family("MistralForCausalLM", sliding_window="sliding_window"),
    "qwen2": Family("Qwen2ForCausalLM", qkv_bias=True, sliding_window="sliding_window"),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        qk_norm=True,
        sliding_window="sliding_window",
    ),
    "phi3": Family("Phi3ForCausalLM", sliding_window="sliding_window", partial_rotary=True),
    "mixtral": Family(
        "MixtralForCausalLM", sliding_window="sliding_window", num_experts="num_local_experts"
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        qk_norm=True,
        sliding_window="sliding_window",
        intermediate_size="moe_intermediate_size",
        num_experts="num_experts",
        normalize_routing="norm_topk_prob",
        fixed_options=(("decoder_sparse_step", 1), ("mlp_only_layers", [])),
    ),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        num_experts="num_local_experts",
        multipliers=True,
    ),
}
