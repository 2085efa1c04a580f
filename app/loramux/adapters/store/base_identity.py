"""Which base model a store is for. Its adapters would give wrong answers on any other."""

from collections.abc import Mapping
from pathlib import Path

from loramux.models.spec import ModelSpec

BaseIdentity = Mapping[str, object]
"""The `base` of store.json."""

_SHAPE = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_layers")


def identify_base(model: str, spec: ModelSpec) -> BaseIdentity:
    folder = Path(model).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else model
    return {"model": name} | {field: getattr(spec, field) for field in _SHAPE}


def find_difference(stored: BaseIdentity, ours: BaseIdentity) -> str | None:
    """In words, why adapters for the `stored` base do not fit `ours`; None if they do."""
    for field, value in ours.items():
        if stored.get(field) != value:
            return f"its {field} is {stored.get(field)!r}, not {value!r}"
    return None
