"""Which base model a store is for. Its adapters would give wrong answers on any other.

A base is known by its shape and its name. One of another name is accepted if it is a quantised
copy of the first, or the original of which the first was one.
"""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from loramux.errors import ModelError
from loramux.models.checkpoint import Checkpoint, open_checkpoint
from loramux.models.description import ModelDescription
from loramux.models.lineage import is_same_embedding, sample_embedding

BaseRecord = dict[str, Any]
"""The `base` of store.json."""

_SHAPE = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_layers")

_log = logging.getLogger(__name__)


class _Lineage(BaseModel):
    is_quantized: bool
    embedding_sample: list[float]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "_Lineage":
        if checkpoint.description is None:
            raise ModelError("its weights are random")
        is_quantized = checkpoint.description.reader is not None
        return cls(is_quantized=is_quantized, embedding_sample=sample_embedding(checkpoint))


class BaseIdentity:
    """The base that is being served."""

    def __init__(self, model: str, checkpoint: Checkpoint) -> None:
        folder = Path(model).expanduser()
        self._name = str(folder.resolve()) if folder.is_dir() else model
        self._checkpoint = checkpoint
        self._shape = {field: getattr(checkpoint.spec, field) for field in _SHAPE}

    def new_record(self) -> BaseRecord:
        return {"model": self._name} | self._shape

    def find_difference(self, stored: BaseRecord) -> str | None:
        """In words, why adapters for the `stored` base do not fit this one; None if they do."""
        causes = [
            f"its {field} is {stored.get(field)!r}, not {value!r}"
            for field, value in self.new_record().items()
            if stored.get(field) != value and not (field == "model" and self._is_listed(stored))
        ]
        if not causes or self._is_listed(stored) or len(causes) > 1:
            return next(iter(causes), None)
        try:
            return None if self._is_copy_of(stored) else causes[0]
        except ModelError as error:
            return f"{causes[0]}, and their weights could not be compared ({error})"

    def update(self, stored: BaseRecord) -> BaseRecord:
        """A record that fits, with what a later start needs to know this base or a copy of it."""
        if not self._is_listed(stored):
            self._warn_of_move(stored["model"])
            return stored | {"copies": [*_list_copies(stored), self._name]}
        description = self._checkpoint.description
        is_at_hand = description is not None and description.has_weights  # so never a download
        if is_at_hand and "lineage" not in stored and stored["model"] == self._name:
            with suppress(ModelError):  # the engine will say what is wrong with the weights
                return stored | {"lineage": _Lineage.of(self._checkpoint).model_dump()}
        return stored

    def _warn_of_move(self, earlier: str) -> None:
        _log.warning(
            "Serving the adapters of %s on %s, taken for the same model in another format because "
            "their embeddings agree. If one of the two has a LoRA merged in, they will be wrong",
            earlier,
            self._name,
        )
        description = self._checkpoint.description
        if description and description.folded_by:
            _log.warning(
                "%s has been rescaled by %s. Adapters that were trained on %s will answer worse",
                self._name,
                description.folded_by,
                earlier,
            )

    def _is_listed(self, stored: BaseRecord) -> bool:
        return self._name in (stored.get("model"), *_list_copies(stored))

    def _is_copy_of(self, stored: BaseRecord) -> bool:
        if self._checkpoint.description is None:
            return False
        try:
            theirs = _Lineage.model_validate(stored.get("lineage"))
            is_quantized = theirs.is_quantized
        except ValidationError:
            theirs, is_quantized = None, False
        if not is_quantized and self._checkpoint.description.reader is None:
            return False
        if theirs is None:
            earlier = ModelDescription.load(str(stored.get("model")))
            if not earlier.has_weights:
                raise ModelError(f"those of {earlier.model} are not on this machine")
            theirs = _Lineage.of(open_checkpoint(earlier))
        return is_same_embedding(theirs.embedding_sample, sample_embedding(self._checkpoint))


def _list_copies(stored: BaseRecord) -> list[object]:
    copies = stored.get("copies")
    return copies if isinstance(copies, list) else []
