"""Random adapters saved by PEFT itself, and the PEFT model that is their reference."""

from __future__ import annotations

import copy
import json
import re
import shutil
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tests.zoo import edits
from tests.zoo.bases import build_tokenizer, load_base, seeded

if TYPE_CHECKING:
    from peft import PeftModel

_DEFAULTS = {
    "r": 8,
    "lora_alpha": 16,
    "target_modules": ["q_proj", "v_proj"],
    "task_type": "CAUSAL_LM",
}


def save_random_adapter(
    base: Path,
    folder: Path,
    seed: int = 0,
    *,
    vocab_size: int | None = None,
    safetensors: bool = True,
    convert_to_plain: bool = False,
    **lora: Any,
) -> Path:
    """Save an adapter with the `LoraConfig` options `lora`, and return `folder`.

    It is rank 8 on q_proj and v_proj unless they say otherwise. `vocab_size` resizes the base
    first. `convert_to_plain` has PEFT rewrite a PiSSA adapter for the unchanged base.
    """
    import peft  # slow, and not needed to list the cases

    config = peft.get_peft_config(copy.deepcopy(_config_fields(lora)))  # PEFT edits lists in place
    initial = folder / "initial"
    with seeded(seed), warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(load_base(base, vocab_size), config)
        if convert_to_plain:
            config.init_lora_weights = True
            model.save_pretrained(initial)
        _randomise(model)
        model.save_pretrained(
            folder,
            safetensors,
            path_initial_model_for_weight_conversion=str(initial) if convert_to_plain else None,
        )
    if convert_to_plain:
        shutil.rmtree(initial)
    (folder / "README.md").unlink()

    # PEFT writes sets in hash order and records a local path; neither belongs in a fixture.
    saved = json.loads((folder / edits.CONFIG).read_text())
    sets = {
        name: sorted(value)
        for name, value in saved.items()
        if name.startswith("target_") and isinstance(value, list)
    }
    edits.set_config(**sets, base_model_name_or_path=f"bases/{base.name}")(folder)
    tokenizer = build_tokenizer() if vocab_size else None
    if vocab_size and vocab_size > len(tokenizer):
        tokenizer.add_tokens([f"<|extra_{index}|>" for index in range(vocab_size - len(tokenizer))])
        tokenizer.save_pretrained(folder)
    return folder


def load_peft_model(base: Path, adapter: Path, vocab_size: int | None = None) -> PeftModel:
    """The reference: transformers with PEFT, in float32, with no adapter tensor missing."""
    from peft import PeftModel

    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", message=".*missing adapter keys")
        return PeftModel.from_pretrained(load_base(base, vocab_size), adapter, torch_device="cpu")


def _config_fields(lora: dict[str, Any]) -> dict[str, Any]:
    if lora.get("peft_type", "LORA") != "LORA":
        return lora
    return {"peft_type": "LORA"} | _DEFAULTS | lora


@torch.no_grad()
def _randomise(model: PeftModel) -> None:
    """Stand in for training: move every trainable tensor well away from its initial value."""
    hidden_size = model.config.get_text_config().hidden_size
    for key, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        if found := re.fullmatch(r"(.*)\.lora_(embedding_)?([AB])\.default(\.weight)?", key):
            path, is_embedding, factor, _ = found.groups()
            layer = model.get_submodule(path)
            if factor == "A":
                width = hidden_size if is_embedding else weight.shape[1]
                weight.normal_(0.0, width**-0.5)
            else:
                gain = 2.0 if is_embedding or "lm_head" in key else 0.5
                weight.normal_(0.0, gain / layer.scaling["default"] / layer.r["default"] ** 0.5)
        elif "magnitude" in key:
            weight.mul_(torch.empty_like(weight).uniform_(0.7, 1.3))
        else:
            weight.add_(torch.randn_like(weight), alpha=0.2)
