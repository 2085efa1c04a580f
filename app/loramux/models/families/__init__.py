"""The model families. Each is a `describe` function from its config to a list of block specs."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from loramux.errors import ModelError
from loramux.models.families import (
    gemma,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    muse,
    olmo,
    phi,
    qwen,
    qwen3_5,
)
from loramux.models.families.common import Config
from loramux.models.spec import ModelSpec


class Family(NamedTuple):
    architecture: str | None
    """None if it comes only inside a wrapper."""
    describe: Callable[[Config], ModelSpec]


class Wrapper(NamedTuple):
    """A multimodal model. Its `text_config` is of one of the families, and is all that runs."""

    architecture: str
    read_as: Callable[[Config], dict[int, int]] = lambda _: {}


FAMILIES = {  # by `model_type`
    "llama": Family("LlamaForCausalLM", llama.describe),
    "mistral": Family("MistralForCausalLM", mistral.describe),
    "qwen2": Family("Qwen2ForCausalLM", qwen.describe_qwen2),
    "qwen3": Family("Qwen3ForCausalLM", qwen.describe_qwen3),
    "phi3": Family("Phi3ForCausalLM", phi.describe),
    "mixtral": Family("MixtralForCausalLM", mistral.describe_mixtral),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen.describe_qwen3_moe),
    "granitemoe": Family("GraniteMoeForCausalLM", granite.describe_moe),
    "granite": Family("GraniteForCausalLM", granite.describe),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", granite.describe_granite4),
    "smollm3": Family("SmolLM3ForCausalLM", llama.describe_smollm3),
    "olmo2": Family("Olmo2ForCausalLM", olmo.describe_olmo2),
    "olmo3": Family("Olmo3ForCausalLM", olmo.describe_olmo3),
    "ministral3": Family("Ministral3ForCausalLM", mistral.describe),
    "gemma2": Family("Gemma2ForCausalLM", gemma.describe_gemma2),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma.describe_gemma3),
    "gemma4_text": Family("Gemma4ForCausalLM", gemma4.describe),
    "gemma4_unified_text": Family(None, gemma4.describe),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss.describe),
    "muse_glimmer_text": Family(None, muse.describe),
    "qwen2_vl_text": Family(None, qwen.describe_qwen2),
    "qwen2_5_vl_text": Family(None, qwen.describe_qwen2),
    "qwen3_vl_text": Family(None, qwen.describe_qwen3),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", qwen3_5.describe),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", qwen3_5.describe_moe),
    "qwen3_next": Family("Qwen3NextForCausalLM", qwen3_5.describe_next),
    "lfm2": Family("Lfm2ForCausalLM", lfm2.describe),
}
WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration"),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", gemma4.read_placeholders_as),
    "gemma4_unified": Wrapper("Gemma4UnifiedForConditionalGeneration", gemma4.read_placeholders_as),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration"),
    "muse_glimmer": Wrapper("MuseGlimmerForConditionalGeneration"),
    "qwen2_vl": Wrapper("Qwen2VLForConditionalGeneration"),
    "qwen2_5_vl": Wrapper("Qwen2_5_VLForConditionalGeneration"),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration"),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration"),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration"),
}


def parse_spec(raw: dict[str, Any], stores_head: Callable[[], bool] = lambda: False) -> ModelSpec:
    """Read the contents of a `config.json`, refusing whatever the decoder would get wrong.

    `stores_head` is asked only if a wrapper and its text model disagree on whether it is tied.
    """
    from transformers import AutoConfig  # slow to import; supplies each family's defaults

    model_type = _check_architecture(raw)
    try:
        config = AutoConfig.for_model(**copy.deepcopy(raw))
    except Exception as error:
        raise ModelError(f"config.json is not a valid {model_type} config: {error}") from None
    if model_type in FAMILIES:
        return FAMILIES[model_type].describe(config)

    text = config.text_config
    if text.model_type not in FAMILIES:
        raise ModelError(f"text_config.model_type={text.model_type!r} is not supported")
    spec = FAMILIES[text.model_type].describe(text)
    is_tied = getattr(config, "tie_word_embeddings", spec.tied_head)
    if is_tied != spec.tied_head:
        is_tied = not stores_head()
    dtype = str(config.dtype or text.dtype).removeprefix("torch.")
    read_as = WRAPPERS[model_type].read_as(config)
    return replace(spec, tied_head=is_tied, checkpoint_dtype=dtype, read_as=read_as)


def _check_architecture(raw: dict[str, Any]) -> str:
    model_type, architectures = str(raw.get("model_type")), raw.get("architectures") or []
    known: dict[str, Family | Wrapper] = {**FAMILIES, **WRAPPERS}
    # transformers goes by model_type alone, so a class's name matters only for the task that it
    # implies. Old and custom names, such as LLaMAForCausalLM, are the same model.
    tasks = ("ForCausalLM", "ForConditionalGeneration")
    generates = any(str(name).endswith(tasks) for name in architectures)
    if model_type not in known or (architectures and not generates):
        supported = ", ".join(
            sorted(each.architecture for each in known.values() if each.architecture)
        )
        name = architectures[0] if architectures else raw.get("model_type")
        raise ModelError(f"The architecture {name!r} is not supported. These are: {supported}")
    return model_type
