"""Reads the files in which sentence-transformers says how an embedding is made. PEFT has none."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, RootModel

from loramux.adapters.files import (
    POOLING_CONFIG,
    SENTENCE_CONFIG,
    SENTENCE_MODULES,
    TRANSFORMER_CONFIG,
    refusal,
)
from loramux.adapters.peft.config import read_side_file
from loramux.adapters.tasks import Embedder, Pooling

_STEPS = [("Transformer", ""), ("Pooling", "1_Pooling")]
_MODES: dict[str, Pooling] = {
    "lasttoken": "lasttoken",
    "mean": "mean",
    "mean_tokens": "mean",
    # These differ from the mean only in the vector's length.
    "mean_sqrt_len_tokens": "mean",
}
_UNLIMITED = 2**31  # transformers writes 1e30
_ELSEWHERE = "Run this model with sentence-transformers itself"


class _Step(BaseModel):
    type: str
    path: str


class _PoolingConfig(BaseModel):
    model_config = ConfigDict(extra="allow")  # older files have a flag for each mode

    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _TransformerConfig(BaseModel):
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, Any] | None = None
    query_length: int | None = None
    document_length: int | None = None
    query_expansion: Any = None


class _SentenceConfig(BaseModel):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class _TokenizerConfig(BaseModel):
    model_max_length: Annotated[float, Field(ge=1)] | None = None
    truncation_side: Literal["left", "right"] = "right"


def list_steps(folder: Path) -> list[tuple[str, str]]:
    """The kind and the folder of each of a model's steps; none without its files."""
    if not (folder / SENTENCE_MODULES).exists():
        return []
    steps = read_side_file(folder, SENTENCE_MODULES, RootModel[list[_Step]]).root
    return [(step.type.rpartition(".")[2], step.path) for step in steps]


def read_embedder(folder: Path) -> Embedder:
    if not (folder / SENTENCE_MODULES).exists():
        return Embedder()
    steps = list_steps(folder)
    if steps[:2] != _STEPS or any(kind != "Normalize" for kind, _ in steps[2:]):
        shown = ", ".join(f"{kind} in {path or '.'}" for kind, path in steps)[:300] or "none"
        cause = f"its steps are {shown}, not Transformer, Pooling in 1_Pooling, and Normalize"
        raise refusal(SENTENCE_MODULES, cause, _ELSEWHERE)
    if not (folder / POOLING_CONFIG).exists():
        cause = f"{POOLING_CONFIG} is missing, so the pooling is unknown"
        raise refusal(SENTENCE_MODULES, cause, "Copy the whole folder, with its subfolders")
    pooling = read_side_file(folder, POOLING_CONFIG, _PoolingConfig)
    transformer = read_side_file(folder, TRANSFORMER_CONFIG, _TransformerConfig)
    sentence = read_side_file(folder, SENTENCE_CONFIG, _SentenceConfig)
    tokenizer = read_side_file(folder, "tokenizer_config.json", _TokenizerConfig)

    for name in ("processing_kwargs", "query_length", "document_length", "query_expansion"):
        if getattr(transformer, name):
            raise refusal(TRANSFORMER_CONFIG, f"{name} is not supported", _ELSEWHERE)
    if sentence.truncate_dim:
        raise refusal(SENTENCE_CONFIG, "truncate_dim is not supported", "Remove it")
    prefixes = {name: prefix or "" for name, prefix in sentence.prompts.items()}
    if sentence.default_prompt_name not in (None, *prefixes):
        cause = "default_prompt_name is not among its prompts"
        raise refusal(SENTENCE_CONFIG, cause, "Name one of them, or none")
    max_tokens = transformer.max_seq_length or tokenizer.model_max_length or _UNLIMITED
    return Embedder(
        pooling=_choose_pooling(pooling),
        prefixes=prefixes,
        default_prefix=prefixes.get(sentence.default_prompt_name or "", ""),
        pools_prefix=pooling.include_prompt,
        as_chat="message" in transformer.modality_config,
        lowercases=transformer.do_lower_case,
        max_tokens=int(max_tokens) if max_tokens < _UNLIMITED else None,
        truncation_side=tokenizer.truncation_side,
    )


def _choose_pooling(config: _PoolingConfig) -> Pooling:
    flags = (name for name, is_on in (config.model_extra or {}).items() if is_on)
    flagged = [name.removeprefix("pooling_mode_") for name in flags if "pooling_mode_" in name]
    modes = config.pooling_mode or flagged or "mean"
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _MODES:
        cause = f"pooling by {mode[:200]} is not supported, only by lasttoken or mean"
        raise refusal(POOLING_CONFIG, cause, _ELSEWHERE)
    return _MODES[mode]
