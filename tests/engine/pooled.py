"""Classifier, reward and embedding adapters, each with the PEFT model that is its reference."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from tests.zoo.adapters import _randomise
from tests.zoo.bases import follow_swiglu_limit, seeded


class Pooled(NamedTuple):
    folder: Path
    model: Any

    @torch.no_grad()
    def answer(self, token_ids, kind="score"):
        output = self.model(input_ids=torch.tensor([token_ids]))
        if kind == "score":
            return output.logits[0].tolist()
        hidden = output.last_hidden_state[0]
        pooled = hidden.mean(0) if kind == "mean" else hidden[-1]
        return (pooled / pooled.norm()).tolist()


def save_classifier(base, folder, num_labels, vocab_size=None, **lora):
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    with seeded(num_labels):
        model = load(base, num_labels=num_labels, attn_implementation="eager")
        if vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        return _save(model, folder, task_type="SEQ_CLS", **lora)


def save_embedder(base, folder, **lora):
    with seeded(0):
        model = transformers.AutoModel.from_pretrained(base, attn_implementation="eager")
        return _save(model, folder, task_type="FEATURE_EXTRACTION", **lora)


def _save(model, folder, **lora):
    import peft

    follow_swiglu_limit(model)
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(**dict(r=4, target_modules="all-linear") | lora)
        tuned = peft.get_peft_model(model, config).eval()
        _randomise(tuned)
        tuned.save_pretrained(folder)
    return Pooled(folder, tuned)
