"""One tiny random model for each family, and the tokenizer that they share."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import pre_tokenizers

VOCAB, HIDDEN, EXPERTS, LAYERS = 300, 128, 4, 2
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 176,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
_MOE = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "intermediate_size": 96}
BASES: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama", "num_hidden_layers": 3},
    "llama_tied": {"model_type": "llama", "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", "sliding_window": 12},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "phi3": {"model_type": "phi3", "original_max_position_embeddings": 512},
    "mixtral": {"model_type": "mixtral", **_MOE},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "head_dim": 32,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 48,
        "norm_topk_prob": True,
    },
    "granitemoe": {
        "model_type": "granitemoe",
        **_MOE,
        "tie_word_embeddings": True,
        "embedding_multiplier": 1.5,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.8,
        "logits_scaling": 1.25,
    },
}


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw from `seed`, and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def build_tokenizer() -> transformers.Qwen2Tokenizer:
    """A byte-level BPE of exactly VOCAB tokens, in the one form that every base loads unchanged."""
    pairs = [(first, second) for first in "Ġtaes" for second in "thenraiso"]
    merges = pairs[: VOCAB - 256 - len(SPECIAL_TOKENS)]
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    pad, start, end = SPECIAL_TOKENS
    return transformers.Qwen2Tokenizer(
        vocab={token: token_id for token_id, token in enumerate(tokens)},
        merges=merges,
        pad_token=pad,
        bos_token=start,
        eos_token=end,
        chat_template=CHAT_TEMPLATE,
    )


@torch.no_grad()
def build_base(name: str, folder: Path, seed: int = 0, **overrides: Any) -> Path:
    """Save the base `name`, with `overrides` to its config, and return `folder`."""
    config = transformers.AutoConfig.for_model(**(COMMON | BASES[name] | overrides))
    with seeded(seed):
        model = transformers.AutoModelForCausalLM.from_config(config)
        for key, weight in model.named_parameters():
            if "norm" in key:
                weight.normal_(1.0, 0.1)
            elif key.endswith(("bias", "embed_tokens.weight", "lm_head.weight")):
                weight.normal_(0.0, 0.4)
            else:
                weight.normal_(0.0, weight.shape[-1] ** -0.5)
        # Mixed signs stop a tied model from only ever repeating its last token.
        model.model.norm.weight.mul_(torch.randn(config.hidden_size).sign())
    model.save_pretrained(folder)
    build_tokenizer().save_pretrained(folder)
    return folder


def model_class(config: dict[str, Any]) -> Any:
    if "vision_config" in config:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def follow_swiglu_limit(model: transformers.PreTrainedModel) -> None:
    """Older releases of transformers fix the limit of gpt-oss's experts at 7."""
    for module in model.modules():
        if hasattr(module, "limit"):
            module.limit = model.config.swiglu_limit


def load_base(folder: Path, vocab_size: int | None = None) -> transformers.PreTrainedModel:
    """Load a base in float32. Resizing it to `vocab_size` gives any new tokens random rows."""
    config = json.loads((folder / "config.json").read_text())
    # The other implementations of attention may drop soft caps and sinks.
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    if config.get("quantization_config", {}).get("quant_method") == "mxfp4":
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model = model_class(config).from_pretrained(folder, dtype=torch.float32, **options).float()
    follow_swiglu_limit(model)
    original_size = model.config.get_text_config().vocab_size
    if vocab_size not in (None, original_size):
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[original_size:].normal_(0.0, 0.6)
    return model
