"""Which files make up an adapter, and what to say about a folder that is not one."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

from loramux.adapters.limits import MAX_SIDE_FILE_BYTES, MAX_WEIGHT_FILE_BYTES
from loramux.adapters.storage import FileInfo, Storage
from loramux.errors import AdapterError

CONFIG = "adapter_config.json"
SAFETENSORS = "adapter_model.safetensors"
PICKLE = "adapter_model.bin"
GENERATION_CONFIG = "generation_config.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
"""The template for requests with tools."""
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    TOOL_TEMPLATE,
    GENERATION_CONFIG,
)
MODEL_CONFIG = "config.json"
"""It describes Medusa heads, or names a classifier's labels."""
SENTENCE_MODULES, SENTENCE_CONFIG, TRANSFORMER_CONFIG, POOLING_CONFIG = SENTENCE_FILES = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
)
"""Those of sentence-transformers. The others count only beside the first."""
MEDUSA_SAFETENSORS, MEDUSA_PICKLE = MEDUSA_FILES = (
    "medusa_lm_head.safetensors",
    "medusa_lm_head.pt",
)
MARKS = (CONFIG, *MEDUSA_FILES)
"""A folder with any of these is an adapter's."""
WEIGHT_FILES = (SAFETENSORS, PICKLE, *MEDUSA_FILES)
CONFIG_AND_WEIGHTS = (CONFIG, *WEIGHT_FILES, MODEL_CONFIG, SENTENCE_MODULES)
ADAPTER_FILES = (*CONFIG_AND_WEIGHTS, *SENTENCE_FILES[1:], *TOKENIZER_FILES)
MEND = "Mend it, or save the adapter again"

# Large, since each block must win the GIL back, yet small enough to stay in the CPU's cache.
BLOCK_BYTES = 4 * 2**20
_LFS_POINTER = b"version https://git-lfs"


def refusal(file: str, cause: str, remedy: str) -> AdapterError:
    """The error for an adapter that cannot be served exactly."""
    return AdapterError(f"{file}: {cause}. {remedy}.")


def is_adapter(names: Collection[str]) -> bool:
    return any(mark in names for mark in MARKS)


def is_used(name: str, names: Collection[str]) -> bool:
    """Whether one of `ADAPTER_FILES` counts in a folder that has `names`."""
    if name in SENTENCE_FILES:
        return SENTENCE_MODULES in names
    return {PICKLE: SAFETENSORS, MEDUSA_PICKLE: MEDUSA_SAFETENSORS}.get(name) not in names


def is_classifier(config: Mapping[str, Any]) -> bool:
    return str(config.get("task_type")).upper() == "SEQ_CLS"


def needs_model_config(folder: Path) -> bool:
    """Beside any other adapter that file is its base's, and no part of its version."""
    if any((folder / name).exists() for name in MEDUSA_FILES):
        return True
    with suppress(OSError, AdapterError):
        return (folder / CONFIG).is_file() and is_classifier(read_json_object(folder / CONFIG))
    return False


def select_files(names: Collection[str], label: str, nested: Collection[str] = ()) -> list[str]:
    """Pick an adapter's files from a folder's `names`, leaving out optimiser states and the like.

    With a LoRA, its config comes first and its weights second. `nested` are the subfolders that
    hold adapters, to be offered if this folder holds none.
    """
    selected = [name for name in ADAPTER_FILES if name in names and is_used(name, names)]
    if selected and selected[0] in MEDUSA_FILES:
        return selected
    if CONFIG not in names:
        if nested:
            shown = sorted(nested, key=lambda name: (len(name), name))[-20:]
            remedy = f"Give one of the subfolders that have one: {', '.join(shown)}"
        elif "config.json" in names and not is_adapter(names):
            remedy = "This is a whole model: serve it as `model`, or give the adapter's own folder"
        else:
            remedy = "Give the folder that PEFT's save_pretrained wrote"
        raise refusal(label, f"there is no {CONFIG}", remedy)
    if SAFETENSORS not in names and PICKLE not in names:
        remedy = "Copy it beside the config, or save the adapter again"
        if "adapters.safetensors" in names:
            remedy = "adapters.safetensors is MLX's format; convert the adapter to PEFT's"
        raise refusal(label, f"there is no weight file, {SAFETENSORS} or {PICKLE}", remedy)
    return selected


def list_adapter_files(folder: Path, label: str) -> list[str]:
    """`select_files` for a local folder."""
    if not folder.is_dir():
        if folder.exists():
            raise refusal(label, "it is a file", "Give the folder that holds the adapter")
        raise refusal(label, "there is no such folder", "Check the path")
    names = [entry.name for entry in os.scandir(folder) if entry.is_file()]
    names += [name for name in (TOOL_TEMPLATE, POOLING_CONFIG) if (folder / name).is_file()]
    marks = () if is_adapter(names) else MARKS
    nested = {path.parent.name for mark in marks for path in folder.glob(f"*/{mark}")}
    return select_files(names, label, nested)


def select_from_tree(
    paths: Collection[PurePosixPath], folder: PurePosixPath, label: str
) -> list[str]:
    """`select_files` for one `folder` of a list of paths."""
    names = [str(path.relative_to(folder)) for path in paths if path.is_relative_to(folder)]
    return select_files(names, label, {str(path.parent) for path in paths if path.name in MARKS})


def list_stored_files(storage: Storage, folder: str) -> dict[str, FileInfo]:
    """The files in `folder` and in the subfolders that an adapter may have."""
    files = storage.files(folder)
    for nested in (TOOL_TEMPLATE, POOLING_CONFIG):
        if is_used(nested, files):
            subfolder = PurePosixPath(nested).parent
            inner = storage.files(str(folder / subfolder))
            files = files | {f"{subfolder}/{name}": inner[name] for name in inner}
    return files


def read_blocks(file: IO[bytes]) -> Iterator[bytes]:
    while block := file.read(BLOCK_BYTES):
        yield block


def check_size(name: str, num_bytes: int) -> None:
    limit = MAX_WEIGHT_FILE_BYTES if name in WEIGHT_FILES else MAX_SIDE_FILE_BYTES
    if num_bytes > limit:
        raise refusal(
            name, f"it is over the limit of {limit:,} bytes", "Check that it is the right file"
        )


def check_file(path: Path) -> None:
    """Refuse a file that is too large, or that only stands in for the real one."""
    check_size(path.name, path.stat().st_size)
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise refusal(path.name, "it is a git-lfs pointer", "Run `git lfs pull`")


def read_json(path: Path, label: str) -> Any:
    check_file(path)
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise refusal(label, f"it is not valid JSON ({error})", MEND) from None


def read_json_object(path: Path) -> dict[str, Any]:
    content = read_json(path, path.name)
    if not isinstance(content, dict):
        raise refusal(path.name, "it does not hold a JSON object", MEND)
    return content
