"""The model families. Each is a `describe` function from its config to a list of block specs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from loramux.errors import ModelError
from loramux.models.families import granite, llama, mistral, phi, qwen
from loramux.models.families.common import Config
from loramux.models.spec import ModelSpec


class Family(NamedTuple):
    architecture: str
    describe: Callable[[Config], ModelSpec]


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


def parse_spec(raw: dict[str, Any]) -> ModelSpec:
    """Read the contents of a `config.json`, refusing whatever the decoder would get wrong."""
    from transformers import AutoConfig  # slow to import; supplies each family's defaults

    family = _find_family(raw)
    try:
        config = AutoConfig.for_model(**raw)
    except Exception as error:
        message = f"config.json is not a valid {raw['model_type']} config: {error}"
        raise ModelError(message) from None
    return family.describe(config)


def _find_family(raw: dict[str, Any]) -> Family:
    family = FAMILIES.get(str(raw.get("model_type")))
    architectures = raw.get("architectures") or []
    # transformers goes by model_type alone, so a class's name matters only for the task that it
    # implies. Old and custom names, such as LLaMAForCausalLM, are the same model.
    is_language_model = any(str(name).endswith("ForCausalLM") for name in architectures)
    if family is None or (architectures and not is_language_model):
        supported = ", ".join(family.architecture for family in FAMILIES.values())
        name = architectures[0] if architectures else raw.get("model_type")
        raise ModelError(f"The architecture {name!r} is not supported. These are: {supported}")
    return family
