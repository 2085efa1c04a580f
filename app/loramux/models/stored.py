"""A checkpoint's safetensors files, seen through their headers: names, types and shapes."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from loramux.errors import ModelError
from loramux.models.names import is_needed

FLOATS = ("F16", "BF16", "F32", "F64")
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class StoredTensor:
    file: Any
    key: str
    dtype: str
    shape: list[int]
    expert: int | None = None
    """If it stands for one expert's part of the file's tensor."""
    is_transposed: bool = False

    def of_expert(self, expert: int, is_transposed: bool) -> "StoredTensor":
        shape = self.shape[:0:-1] if is_transposed else self.shape[1:]
        return replace(self, shape=shape, expert=expert, is_transposed=is_transposed)

    def read(self, device: torch.device) -> Tensor:
        if self.expert is not None:
            return self.read_part(*[slice(None)] * len(self.shape)).to(device)
        tensor: Tensor = self.file.get_tensor(self.key)
        return tensor.to(device)

    def read_part(self, *index: slice) -> Tensor:
        """Touches only that part of the file."""
        expert = () if self.expert is None else (self.expert,)
        in_file = index[::-1] if self.is_transposed else index
        tensor: Tensor = self.file.get_slice(self.key)[*expert, *in_file]
        return tensor.T if self.is_transposed else tensor

    def expect(self, dtypes: Collection[str], *shapes: Sequence[int]) -> None:
        """With no `shapes`, any will do."""
        if self.dtype not in dtypes:
            raise ModelError(
                f"{self.key} is stored as {self.dtype}, but config.json implies "
                f"{' or '.join(dtypes)}. Use the config, with any quantization_config, that was "
                "saved with these weights"
            )
        if shapes and self.shape not in map(list, shapes):
            raise ModelError(
                f"{self.key} has shape {self.shape}; the config implies {list(shapes[0])}"
            )


class StoredModule:
    """The tensors of one linear layer, by the rest of their names. Each is taken or skipped."""

    def __init__(self, path: str, shape: tuple[int, int], tensors: dict[str, StoredTensor]) -> None:
        self.path, self.shape, self.unclaimed = path, shape, tensors

    def has(self, name: str) -> bool:
        return name in self.unclaimed

    def dtype(self, name: str) -> str | None:
        return self.unclaimed[name].dtype if self.has(name) else None

    def take(self, name: str, dtypes: Collection[str], *shapes: Sequence[int]) -> StoredTensor:
        if not self.has(name):
            raise ModelError(
                f"The checkpoint lacks the tensor {self.path}.{name}, which its "
                "quantization_config calls for. Download or quantise it again"
            )
        self.unclaimed[name].expect(dtypes, *shapes)
        return self.unclaimed.pop(name)

    def skip(self, *names: str) -> None:
        for name in names:
            self.unclaimed.pop(name, None)


def list_weight_files(folder: Path) -> list[str]:
    """Those that hold anything of the text model."""
    listing = folder / _INDEX
    if (folder / "model.safetensors").exists():
        return ["model.safetensors"]
    if listing.exists():
        return sorted({name for key, name in _read_weight_map(folder).items() if is_needed(key)})
    autogptq_files = sorted(file.name for file in folder.glob("gptq_model*.safetensors"))
    return autogptq_files or ["model.safetensors"]


def list_keys(folder: Path) -> list[str]:
    """The tensors' names, from the index if there is one, so that no weights need be there."""
    if (folder / "model.safetensors").exists() or not (folder / _INDEX).exists():
        return [tensor.key for tensor in list_tensors(folder)]
    return list(_read_weight_map(folder))


def _read_weight_map(folder: Path) -> dict[str, str]:
    return dict(read_json(folder / _INDEX).get("weight_map", {}))


def list_tensors(folder: Path) -> list[StoredTensor]:
    tensors = []
    for name in list_weight_files(folder):
        if not (folder / name).exists():
            raise ModelError(f"{folder} has no {name}; only safetensors checkpoints are read")
        try:
            file = safe_open(folder / name, framework="pt")
        except (OSError, SafetensorError) as error:
            raise ModelError(f"{folder / name} is not a whole safetensors file: {error}") from None
        for key in file.keys():  # noqa: SIM118 - not a dict
            header = file.get_slice(key)
            tensors.append(StoredTensor(file, key, header.get_dtype(), header.get_shape()))
    return tensors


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
