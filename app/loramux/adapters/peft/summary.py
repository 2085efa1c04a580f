"""What an adapter is, in brief: for checks, dry runs and listings."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers
from pydantic import BaseModel, ConfigDict

from loramux.adapters.files import (
    CONFIG,
    GENERATION_CONFIG,
    MEDUSA_FILES,
    SENTENCE_FILES,
    check_file,
    list_adapter_files,
    read_json_object,
    refusal,
)
from loramux.adapters.peft.classifier import read_classifier
from loramux.adapters.peft.config import read_config
from loramux.adapters.peft.embedder import read_embedder
from loramux.adapters.tasks import Classifier, Embedder, Task
from loramux.errors import SettingsError
from loramux.models.spec import EMBEDDING, HEAD, ModelSpec

if TYPE_CHECKING:
    from loramux.adapters.weights import AdapterWeights

_log = logging.getLogger(__name__)


class AdapterSummary(BaseModel):
    model_config = ConfigDict(frozen=True)

    lora_ranks: tuple[int, ...]
    """The different ranks that it uses, ascending."""
    targets: tuple[str, ...]
    """The modules with a low-rank delta, such as `q_proj` or `experts.up_proj`."""
    features: tuple[str, ...]
    """What it does beyond low-rank deltas on attention and dense MLP layers."""
    num_parameters: int
    """As served: the parts of a stacked module each count their shared factor."""
    file_bytes: int
    vocab_size: int
    has_tokenizer: bool
    has_chat_template: bool
    stop_token_ids: tuple[int, ...]
    """From its own generation config."""
    warnings: tuple[str, ...] = ()
    classifier: Classifier | None = None
    embedder: Embedder | None = None
    """An adapter with either of these generates no text."""

    @property
    def task(self) -> Task:
        return "classify" if self.classifier else "embed" if self.embedder else "generate"


def summarize(folder: Path, weights: AdapterWeights, spec: ModelSpec) -> AdapterSummary:
    """Describe the adapter that was read from `folder`, and refuse it if a side file is broken."""
    names = list_adapter_files(folder, str(folder))
    for name in names:
        check_file(folder / name)
    side = {
        name: read_json_object(folder / name)
        for name in names
        if name.endswith(".json") and name not in (CONFIG, "tokenizer.json", *SENTENCE_FILES)
    }
    for name in names:
        if name.endswith(".jinja"):
            _check_text(folder / name)
    warnings = [*weights.notes, *_warn_of_no_effect(weights)]
    if CONFIG in names and (unknown := read_config(folder).unknown_fields):
        warnings.append(f"{CONFIG}: unknown fields are ignored: {', '.join(unknown[:20])[:500]}")
    if "tokenizer.json" in names:
        excess = _count_tokens(folder / "tokenizer.json") - weights.vocab_size
        if excess > 0:
            warnings.append(f"tokenizer.json: {excess} of its tokens have no embedding")

    deltas, score = weights.deltas, weights.score
    tensors = [factor for delta in deltas.values() for factor in (delta.a, delta.b)]
    tensors += [entry.rows for entry in weights.token_rows.values()]
    for whole in (weights.gains, weights.magnitudes, weights.biases, weights.norms, weights.tables):
        tensors += whole.values()
    tensors += [] if score is None else [score]
    targets = {site.name if site.expert is None else f"experts.{site.name}" for site in deltas}
    return AdapterSummary(
        lora_ranks=tuple(sorted({delta.lora_rank for delta in deltas.values()})),
        targets=tuple(sorted(targets)),
        features=list_features(weights, spec),
        num_parameters=sum(tensor.numel() for tensor in tensors)
        + (weights.medusa.shape.num_weights if weights.medusa else 0),
        file_bytes=sum((folder / name).stat().st_size for name in names),
        vocab_size=weights.vocab_size,
        has_tokenizer="tokenizer.json" in names,
        has_chat_template="chat_template.jinja" in names
        or bool(side.get("tokenizer_config.json", {}).get("chat_template")),
        stop_token_ids=_stop_token_ids(side.get(GENERATION_CONFIG, {}).get("eos_token_id")),
        warnings=tuple(warnings),
        classifier=None if score is None else read_classifier(folder, len(score), spec),
        embedder=read_embedder(folder) if weights.task == "embed" else None,
    )


def require_heads(summary: AdapterSummary) -> None:
    """For the source of the `medusa` setting."""
    if "medusa" not in summary.features:
        raise SettingsError(f"The source of medusa has no {' or '.join(MEDUSA_FILES)}", "medusa")


def log_warnings(name: str, summary: AdapterSummary) -> None:
    for warning in summary.warnings:
        _log.warning("Adapter %r: %r", name, warning)


def list_features(weights: AdapterWeights, spec: ModelSpec) -> tuple[str, ...]:
    features = {
        "embedding_lora": EMBEDDING in weights.deltas,
        "head_lora": HEAD in weights.deltas,
        "experts": any(site.expert is not None for site in weights.deltas),
        "router": any(site.name == "router" for site in weights.deltas),
        "dora": weights.gains or weights.magnitudes,
        "biases": weights.biases,
        "norms": weights.norms,
        "saved_tables": weights.tables,
        "token_rows": weights.token_rows,
        "added_tokens": weights.vocab_size > spec.vocab_size,
        "activated": weights.invocation_token_ids,
        "medusa": weights.medusa,
        "classifier": weights.task == "classify",
        "embedder": weights.task == "embed",
    }
    return tuple(name for name, is_used in features.items() if is_used)


def _warn_of_no_effect(weights: AdapterWeights) -> list[str]:
    """PEFT loads such an adapter in silence and answers as the base does, which nobody meant."""
    deltas = weights.deltas.values()
    if num_unscaled := sum(delta.scale == 0 for delta in deltas):
        return [
            f"{CONFIG}: lora_alpha, or its entry in alpha_pattern, is 0 for {num_unscaled} of the "
            f"{len(deltas)} adapted weights, so their LoRA has no effect. Set it to the value of "
            "training"
        ]
    if deltas and not any(delta.b.any() and delta.a.any() for delta in deltas):
        return [
            "Each pair of LoRA factors has one that is all zeros, as before training, so the LoRA "
            "has no effect. Check that the trained weights were saved"
        ]
    return []


def _check_text(path: Path) -> None:
    try:
        path.read_text(encoding="utf-8")
    except UnicodeError:
        raise refusal(path.name, "it is not UTF-8 text", "Save it as UTF-8") from None


def _count_tokens(path: Path) -> int:
    try:
        return int(tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig")).get_vocab_size())
    except Exception as error:  # the library raises nothing more specific
        cause = f"it is not a whole tokenizer ({error})"
        raise refusal(path.name, cause, "Save it again, or remove it to use the base's") from None


def _stop_token_ids(value: object) -> tuple[int, ...]:
    token_ids: list[Any] = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token_id) is int and 0 <= token_id < 2**31 for token_id in token_ids):
        cause = "eos_token_id is not a token id or a list of them"
        raise refusal(GENERATION_CONFIG, cause, "Mend it, or remove the file")
    return tuple(token_ids)
