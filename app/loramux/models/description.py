"""Finding a model's files, and reading its configs."""

from __future__ import annotations

import glob
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError

from loramux.errors import ModelError
from loramux.models.families import parse_spec
from loramux.models.formats.readers import find_reader
from loramux.models.formats.readers.reader import Reader
from loramux.models.spec import ModelSpec
from loramux.models.stored import list_keys, list_weight_files, read_json
from loramux.progress import LateBar

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "recipe.yaml"]
_OTHER_FOLDERS = ["original/*", "onnx/*"]  # the same model for other programs
_WEIGHT_FILES = ["model.safetensors", "gptq_model*.safetensors"]  # and those in an index
_QUANTIZATION_FILES = {  # where some quantisers put their settings, and the `quant_method` of each
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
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
    reader: Reader | None = None
    """For a quantised checkpoint."""
    folded_by: str | None = None
    """The method, if any, that rescaled the inputs of its projections."""

    @classmethod
    def load(cls, model: str, revision: str | None = None) -> ModelDescription:
        """Read `model`, a folder or a Hugging Face id. Raises `ModelError` with the cause."""
        folder = _locate(model, revision, _SMALL_FILES)
        config = read_json(folder / "config.json")
        generation_file = folder / "generation_config.json"
        generation = read_json(generation_file) if generation_file.exists() else {}
        stop = generation.get("eos_token_id")
        for fields in (config, config.get("text_config")):
            if stop is None and isinstance(fields, dict):
                stop = fields.get("eos_token_id")
        quantization = config.pop("quantization_config", None) or _find_quantization(folder, config)
        spec = parse_spec(config, stores_head=lambda: _stores_head(model, folder))
        reader = find_reader(quantization) if quantization else None
        stop_token_ids = frozenset(
            token_id
            for token_id in ([stop] if isinstance(stop, int) else stop or [])
            if 0 <= token_id < spec.vocab_size
        )
        defaults = {
            name: default if generation.get(name) is None else generation[name]
            for name, default in _SAMPLING_DEFAULTS.items()
        }
        folded_by = _find_folding(folder, reader)
        return cls(model, revision, folder, spec, stop_token_ids, defaults, reader, folded_by)

    @property
    def has_weights(self) -> bool:
        """Whether reading them would download nothing."""
        with suppress(ModelError):
            return all((self.folder / name).exists() for name in list_weight_files(self.folder))
        return False

    def fetch_weights(self) -> Path:
        """Download the weights if need be, and return their folder."""
        return _fetch_weights(self.model, self.folder)


def _fetch_weights(model: str, folder: Path) -> Path:
    if Path(model).expanduser().is_dir():
        return folder
    # A snapshot's folder is named for its commit, which keeps the weights with their config.
    names = [*_WEIGHT_FILES, *map(glob.escape, list_weight_files(folder))]
    return _locate(model, folder.name, names)


def _stores_head(model: str, folder: Path) -> bool:
    if not (folder / "model.safetensors.index.json").exists():
        folder = _fetch_weights(model, folder)
    with suppress(ModelError):  # whoever needs the weights will say what is wrong with them
        return any("lm_head." in key for key in list_keys(folder))
    return False


def _find_quantization(folder: Path, config: Mapping[str, Any]) -> dict[str, Any] | None:
    """What stands for `quantization_config` in older checkpoints."""
    compression = config.get("compression_config")
    if isinstance(compression, dict) and compression.get("config_groups"):  # or it is only sparse
        return compression
    for name, method in _QUANTIZATION_FILES.items():
        if (folder / name).exists():
            return {"quant_method": method} | read_json(folder / name)
    return None


def _find_folding(folder: Path, reader: Reader | None) -> str | None:
    """llm-compressor's configs do not tell, but it saves its recipe beside them."""
    recipe = folder / "recipe.yaml"
    if not recipe.exists() or (reader and reader.name == "awq"):
        return reader.folded_by if reader else None
    steps = recipe.read_bytes()
    return next(
        (name for name in ("AWQ", "SmoothQuant") if f"{name}Modifier".encode() in steps), None
    )


def _locate(model: str, revision: str | None, patterns: list[str]) -> Path:
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder.absolute()
    if model.startswith(("/", ".", "~")):
        raise ModelError(f"The model folder {model!r} does not exist")
    try:
        # The config names the commit, since a mirror may report a newer one than it can list.
        config = huggingface_hub.hf_hub_download(
            model, "config.json", revision=revision, tqdm_class=LateBar
        )
        folder = Path(config).parent
        # Offline, the hub refuses a snapshot that lacks any file that matches, needed or not.
        # Whoever reads the folder will name a file that is really missing.
        with suppress(LocalEntryNotFoundError):
            huggingface_hub.snapshot_download(
                model,
                revision=folder.name,
                allow_patterns=patterns,
                ignore_patterns=_OTHER_FOLDERS,
                tqdm_class=LateBar,
            )
    except Exception as error:
        raise ModelError(
            f"The model {model!r} is not a folder, and the Hugging Face hub did not supply it: "
            f"{error}"
        ) from error
    return folder
