"""Reads a `SEQ_CLS` adapter's score head, and the labels that its author may have saved."""

import re
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, NonNegativeInt
from torch import Tensor

from loramux.adapters.files import MODEL_CONFIG, SENTENCE_MODULES, refusal
from loramux.adapters.limits import MAX_LABELS
from loramux.adapters.peft.config import read_side_file
from loramux.adapters.peft.embedder import list_steps
from loramux.adapters.peft.keys import unwrap_key
from loramux.adapters.peft.remedies import MERGE, ONE_ADAPTER
from loramux.adapters.tasks import Classifier
from loramux.models.spec import ModelSpec

_TRAINED = re.compile(r"score\.(modules_to_save\.([^.]+\.)?)?weight")
_UNTRAINED = "score.original_module.weight"


class _ModelConfig(BaseModel):
    id2label: dict[int, str] | None = None
    problem_type: (
        Literal["single_label_classification", "multi_label_classification", "regression"] | None
    ) = None
    pad_token_id: NonNegativeInt | None = None


def take_score(tensors: dict[str, Tensor], file: str, spec: ModelSpec) -> Tensor:
    """Remove the head from `tensors`, and return it: [labels, hidden size]."""
    found = []
    for key in [key for key in tensors if "score." in key]:
        plain = unwrap_key(key)
        if _TRAINED.fullmatch(plain):
            found.append(tensors.pop(key))
        elif plain == _UNTRAINED:
            del tensors[key]
        elif plain.startswith("score."):
            cause = f"its head has {plain[:200]}, and only a plain score.weight is served"
            raise refusal(file, cause, f"Leave score out of target_modules. Or: {MERGE}")
    if not found:
        cause = "task_type is 'SEQ_CLS', but the classifier's head, score.weight, was not saved"
        remedy = 'Save it again with modules_to_save=["score"], or correct the task_type'
        raise refusal(file, cause, remedy)
    score = found[0]
    if not all(torch.equal(score.float(), other.float()) for other in found[1:]):
        raise refusal(file, "it has two different score.weight", ONE_ADAPTER)
    if score.dim() != 2 or score.shape[1] != spec.hidden_size or not len(score):
        cause = f"score.weight is {list(score.shape)}, not [labels, {spec.hidden_size}]"
        raise refusal(file, cause, "It does not fit this base; serve the model it was trained on")
    if len(score) > MAX_LABELS:
        cause = f"it has {len(score):,} labels, over the limit of {MAX_LABELS:,}"
        raise refusal(file, cause, "Divide them among several adapters")
    return score


def read_classifier(folder: Path, num_labels: int, spec: ModelSpec) -> Classifier:
    if any(kind != "Transformer" for kind, _ in list_steps(folder)):
        cause = "it lists steps after the classifier, which are not served"
        raise refusal(SENTENCE_MODULES, cause, "Remove the file, if the logits are what you want")
    config = read_side_file(folder, MODEL_CONFIG, _ModelConfig)
    names = config.id2label or {number: f"LABEL_{number}" for number in range(num_labels)}
    if sorted(names) != list(range(num_labels)):
        cause = f"id2label does not name exactly the head's {num_labels} labels, from 0"
        raise refusal(MODEL_CONFIG, cause, "Save the config of the model that was trained")
    activation: Literal["softmax", "sigmoid", "none"] = "softmax"
    if config.problem_type == "regression":
        activation = "none"
    elif config.problem_type == "multi_label_classification" or num_labels == 1:
        activation = "sigmoid"
    return Classifier(
        labels=tuple(names[number] for number in range(num_labels)),
        activation=activation,
        pad_token_id=spec.pad_token_id if config.pad_token_id is None else config.pad_token_id,
    )
