"""Finding a model's files, and reading its configs."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

from loramux.errors import ModelError
from loramux.models.families import FAMILIES, Family
from loramux.models.rope import SCALING_RULES
from loramux.models.spec import MLP_LINEARS, ModelSpec
from loramux.progress import LateBar

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_OTHER_FOLDERS = ["original/*", "onnx/*"]  # the same model for other programs
_WEIGHT_FILES = ["model*.safetensors"]
_SAMPLING_DEFAULTS = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}


@dataclass(frozen=True)
class ModelDescription:
    """A base model without its weights."""

    model: str
    revision: str | None
    folder: Path
    """Holds the configs and the tokenizer; the weights too, after `fetch_weights`."""
    spec: ModelSpec
    stop_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, float]

    @classmethod
    def load(cls, model: str, revision: str | None = None) -> ModelDescription:
        """Read `model`, a folder or a Hugging Face id. Raises `ModelError` with the cause."""
        folder = _locate(model, revision, _SMALL_FILES)
        config = read_json(folder / "config.json")
        generation_file = folder / "generation_config.json"
        generation = read_json(generation_file) if generation_file.exists() else {}
        stop = generation.get("eos_token_id")
        stop = config.get("eos_token_id") if stop is None else stop
        spec = parse_spec(config)
        stop_token_ids = frozenset(
            token_id
            for token_id in ([stop] if isinstance(stop, int) else stop or [])
            if 0 <= token_id < spec.vocab_size
        )
        defaults = {
            name: default if generation.get(name) is None else generation[name]
            for name, default in _SAMPLING_DEFAULTS.items()
        }
        return cls(model, revision, folder, spec, stop_token_ids, defaults)

    def fetch_weights(self) -> Path:
        """Download the weights if need be, and return their folder."""
        if Path(self.model).expanduser().is_dir():
            return self.folder
        # A snapshot's folder is named for its commit, which keeps the weights with their config.
        return _locate(self.model, self.folder.name, _WEIGHT_FILES)


def _locate(model: str, revision: str | None, patterns: list[str]) -> Path:
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder.absolute()
    if model.startswith(("/", ".", "~")):
        raise ModelError(f"The model folder {model!r} does not exist")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                model,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=_OTHER_FOLDERS,
                tqdm_class=LateBar,
            )
        )
    except Exception as error:
        # Offline, the hub refuses a snapshot that lacks any file that matches, needed or not.
        # Whoever reads the folder will name a file that is really missing.
        with suppress(HFValidationError):
            config = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
            if isinstance(config, str) and isinstance(error, LocalEntryNotFoundError):
                return Path(config).parent
        raise ModelError(
            f"The model {model!r} is not a folder, and the Hugging Face hub did not supply it: "
            f"{error}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    """Read one of a model's JSON files."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ModelError(f"{path.parent} has no {path.name}, so it is not a model") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content


def parse_spec(raw: dict[str, Any]) -> ModelSpec:
    """Read the contents of a `config.json`, refusing whatever the decoder would get wrong."""
    from transformers import AutoConfig  # slow to import; supplies each family's defaults

    family = _find_family(raw)
    try:
        config = AutoConfig.for_model(**raw)
    except Exception as error:
        raise ModelError(
            f"config.json is not a valid {raw['model_type']} config: {error}"
        ) from None
    rope = dict(config.rope_parameters)
    _refuse_other_maths(config, family, rope)

    def option(value: bool | str) -> bool:
        return bool(getattr(config, value)) if isinstance(value, str) else value

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    window = (family.sliding_window and getattr(config, family.sliding_window)) or 0
    layer_types = getattr(config, "layer_types", None)
    layer_types = layer_types or ["sliding_attention"] * config.num_hidden_layers
    biased = [
        *(("q_proj", "k_proj", "v_proj") if option(family.qkv_bias) else ()),
        *(("o_proj",) if option(family.output_bias) else ()),
        *(MLP_LINEARS if option(family.mlp_bias) else ()),
    ]
    max_positions = config.max_position_embeddings
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        stretched = int(rope["original_max_position_embeddings"] * rope["factor"])
        max_positions = max(max_positions, stretched)
    return ModelSpec(
        model_type=raw["model_type"],
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=getattr(config, family.intermediate_size),
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        max_positions=max_positions,
        norm_eps=config.rms_norm_eps,
        rope=rope,
        rotary_dim=int(head_dim * rope.get("partial_rotary_factor", 1.0)),
        windows=tuple(window if kind == "sliding_attention" else 0 for kind in layer_types),
        tied_head=config.tie_word_embeddings,
        biased=frozenset(biased),
        qk_norm=family.qk_norm,
        num_experts=getattr(config, family.num_experts) if family.num_experts else 0,
        experts_per_token=config.num_experts_per_tok if family.num_experts else 0,
        normalize_routing=option(family.normalize_routing),
        embedding_scale=config.embedding_multiplier if family.multipliers else 1.0,
        attention_scale=config.attention_multiplier if family.multipliers else head_dim**-0.5,
        residual_scale=config.residual_multiplier if family.multipliers else 1.0,
        logit_scale=1 / config.logits_scaling if family.multipliers else 1.0,
        checkpoint_dtype=str(config.dtype).removeprefix("torch."),
    )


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


def _refuse_other_maths(config: Any, family: Family, rope: dict[str, Any]) -> None:
    if getattr(config, "quantization_config", None):
        raise ModelError("quantization_config is not supported; serve the unquantised checkpoint")
    if config.hidden_act not in ("silu", "swish"):  # two names for one function
        raise ModelError(f"hidden_act={config.hidden_act!r} is not supported, only 'silu'")
    for name, implemented in (("is_causal", True), *family.fixed_options):
        value = getattr(config, name, None)
        if value not in (None, implemented):
            raise ModelError(f"{name}={value!r} is not supported, only {implemented!r}")
    if rope.get("rope_type") not in SCALING_RULES:
        raise ModelError(
            f"rope_type={rope.get('rope_type')!r} is not supported, only {', '.join(SCALING_RULES)}"
        )
    if rope.get("partial_rotary_factor", 1.0) != 1.0 and not family.partial_rotary:
        raise ModelError(f"partial_rotary_factor is not supported for {family.architecture}")
    for kind in getattr(config, "layer_types", None) or []:
        if kind not in ("full_attention", "sliding_attention"):
            raise ModelError(f"layer_types holds {kind!r}, which is not supported")
