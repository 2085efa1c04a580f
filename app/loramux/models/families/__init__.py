"""The model families. Each is a `describe` function from its config to a list of block specs."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from loramux.errors import ModelError
from loramux.models.families import granite, llama, mistral, phi, qwen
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
}
WRAPPERS: dict[str, Wrapper] = {}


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
