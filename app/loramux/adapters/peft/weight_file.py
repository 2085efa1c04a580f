"""Opens an adapter's safetensors or pickle file. Its tensors are memory-mapped, not copied."""

import itertools
import math
import zipfile
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from loramux.adapters.files import check_file, check_size, refusal
from loramux.adapters.limits import MAX_TENSORS

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_SAVE_AGAIN = "Copy or save the adapter again"


def read_tensors(path: Path, check_values: bool) -> dict[str, Tensor]:
    """Read a safetensors file or a pickle of float tensors; `check_values` refuses NaN and inf."""
    check_file(path)
    tensors, blocks = (_map_safetensors if path.suffix == ".safetensors" else _read_pickle)(path)
    if check_values and not all(map(_is_finite, blocks)):
        key = next(key for key, tensor in tensors.items() if not _is_finite(tensor))
        raise refusal(
            path.name,
            f"{key} holds NaN or infinity",
            "Training diverged; use an earlier checkpoint",
        )
    return tensors


def _is_finite(tensor: Tensor) -> bool:
    # A sum is many times faster than isfinite. It can only err by overflowing.
    return math.isfinite(tensor.sum()) or all(map(math.isfinite, tensor.aminmax()))


def _map_safetensors(path: Path) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Return the tensors, and the few flat blocks, one for each dtype, that they are views of.

    Each torch call releases the GIL and must win it back from the engine's loop, so calls are kept
    few: one for each tensor, where safetensors' `get_tensor` makes several. The library still
    checks the header, which ensures that the tensors lie end to end.
    """
    try:
        with safe_open(path, framework="numpy") as file:
            keys = file.offset_keys()
            _check_count(path.name, len(keys))
            slices = {key: file.get_slice(key) for key in keys}
            shapes = {key: part.get_shape() for key, part in slices.items()}
            dtypes = {key: part.get_dtype() for key, part in slices.items()}
    except SafetensorError as error:
        cause = f"it is cut short, or is not a safetensors file ({error})"
        raise refusal(path.name, cause, _SAVE_AGAIN) from None
    for key in keys:
        _check_tensor(path.name, key, shapes[key], dtypes[key], dtypes[key] in _DTYPES)

    content = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
    start = len(content) - sum(
        math.prod(shapes[key]) * _DTYPES[dtypes[key]].itemsize for key in keys
    )
    tensors, blocks = {}, []
    for dtype, run in itertools.groupby(keys, key=lambda key: _DTYPES[dtypes[key]]):
        sizes = {key: math.prod(shapes[key]) for key in run}
        raw = content[start : start + sum(sizes.values()) * dtype.itemsize]
        block = (raw.clone() if start % dtype.itemsize else raw).view(dtype)
        offset = int(block.storage_offset())
        for key, size in sizes.items():
            shape = shapes[key]
            strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            tensors[key] = block.as_strided(shape, strides, offset)
            offset += size
        blocks.append(block)
        start += len(raw)
    return tensors, blocks


def _read_pickle(path: Path) -> tuple[dict[str, Tensor], list[Tensor]]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except Exception as error:
        cause = f"it is cut short, or torch.save did not write it ({error})"
        raise refusal(path.name, cause, _SAVE_AGAIN) from None
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise refusal(path.name, "it is compressed, which torch.save never does", _SAVE_AGAIN)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception:  # the message would advise turning weights_only off
        cause = "it is damaged, or holds objects other than tensors"
        raise refusal(path.name, cause, "Save the adapter as safetensors") from None
    if not isinstance(content, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in content.items()
    ):
        raise refusal(path.name, "it is not a dict of tensors", "Save it with save_pretrained")
    _check_count(path.name, len(content))
    for key, tensor in content.items():
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
            raise refusal(path.name, f"{key} is not a dense tensor with values", _SAVE_AGAIN)
        is_float = tensor.dtype in _DTYPES.values()
        _check_tensor(path.name, key, list(tensor.shape), str(tensor.dtype), is_float)
    # Views can repeat a few stored bytes any number of times.
    check_size(path.name, sum(tensor.numel() * tensor.itemsize for tensor in content.values()))
    tensors = {key: tensor.detach() for key, tensor in content.items()}
    return tensors, list(tensors.values())


def _check_count(file: str, count: int) -> None:
    if count == 0:
        raise refusal(file, "it holds no tensors", "Save the adapter again, from the PEFT model")
    if count > MAX_TENSORS:
        cause = f"its {count:,} tensors are over the limit of {MAX_TENSORS:,}"
        raise refusal(file, cause, "Check that it is the right file")


def _check_tensor(file: str, key: str, shape: list[int], dtype: str, is_float: bool) -> None:
    if not is_float:
        cause = f"{key} is {dtype}, not a float of 16 bits or more"
        raise refusal(file, cause, "Save the adapter alone and unquantised")
    if 0 in shape:
        raise refusal(
            file,
            f"{key} is empty, as when ZeRO-3 or FSDP shards are saved without being gathered",
            "Gather the full state dict, then save it",
        )
    if len(shape) > 3:
        raise refusal(file, f"{key} has {len(shape)} dimensions", "Check that it is the right file")
