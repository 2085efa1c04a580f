"""The places that an adapter can come from. Each yields its files as blocks of bytes."""

import errno
import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Protocol

from loramux.adapters.files import (
    ADAPTER_FILES,
    CONFIG,
    SAFETENSORS,
    check_size,
    list_adapter_files,
    read_blocks,
    refusal,
    select_files,
    select_from_tree,
)
from loramux.adapters.sources.hub import HubSource
from loramux.adapters.storage import S3Storage
from loramux.errors import AdapterError, ForbiddenError, UnavailableError

Files = Iterator[tuple[str, Iterable[bytes]]]

_S3_URL = re.compile(r"s3://[a-zA-Z0-9_.-]{1,255}(/[^?]*)?")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")


class Source(Protocol):
    @property
    def label(self) -> str:
        """Where the adapter is from, for messages and listings."""

    def read_files(self) -> Files:
        """Yield each file's name and blocks. Use up one file before asking for the next."""


def parse_source(text: str | Path) -> Source:
    """Read a source from someone trusted with the whole machine; for others, see `SourcePolicy`."""
    if isinstance(text, Path):
        return FolderSource(text.expanduser().absolute())
    if text.startswith("hf://"):
        return HubSource.parse(text)
    if _S3_URL.fullmatch(text):
        return S3Source(text)
    if "://" in text or not text or "\0" in text:
        raise AdapterError(
            f"The source {text!r} is not a folder, hf://owner/repository or s3://bucket/prefix",
            "source",
        )
    if is_hub_id(text) and not os.path.exists(text.partition("/")[0]):  # noqa: PTH110 - never raises
        return HubSource.parse(f"hf://{text}")
    return FolderSource(Path(os.path.expanduser(text)).absolute())  # noqa: PTH111 - likewise


def is_hub_id(text: str) -> bool:
    return _HUB_ID.fullmatch(text) is not None


def lies_within(path: Path, roots: Iterable[Path]) -> bool:
    """Whether `path` is under one of `roots` once every symbolic link is followed."""
    real = Path(os.path.realpath(path))
    return any(real.is_relative_to(os.path.realpath(root)) for root in roots)


@dataclass(frozen=True)
class FolderSource:
    folder: Path
    roots: tuple[Path, ...] | None = None
    """If given, no symbolic link may lead out of these folders."""

    @property
    def label(self) -> str:
        return str(self.folder)

    def fingerprint(self) -> str:
        """Changes whenever one of the adapter's files does. It costs a `stat` for each."""
        states = []
        for name in ADAPTER_FILES:
            try:
                status = (self.folder / name).stat()
            except OSError:
                continue
            states.append((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return hashlib.sha256(repr(states).encode()).hexdigest()[:16]

    def read_files(self) -> Files:
        self._confine(self.folder)
        before = self.fingerprint()
        try:
            names = list_adapter_files(self.folder, self.label)
        except OSError as error:
            raise self._unreadable(error) from None
        for name in names:
            yield name, self._read(self.folder / name)
        if self.fingerprint() != before:
            raise _changed(self.label)

    def _read(self, path: Path) -> Iterator[bytes]:
        try:
            self._confine(path)
            with path.open("rb", buffering=0) as file:
                # A link could have been swapped in for just the moment of opening.
                opened, real = os.fstat(file.fileno()), path.resolve()
                self._confine(real)
                if not os.path.samestat(opened, real.lstat()):
                    raise OSError(f"{path.name} was replaced as it was opened")
                check_size(path.name, opened.st_size)
                yield from read_blocks(file)
        except OSError as error:
            raise self._unreadable(error) from None

    def _confine(self, path: Path) -> None:
        if self.roots is not None and not lies_within(path, self.roots):
            raise ForbiddenError(f"A link in {self.label} leads out of adapter_dirs", "source")

    def _unreadable(self, error: OSError) -> AdapterError:
        return refusal(self.label, f"it cannot be read ({error})", "Check the path and its owner")


@dataclass(frozen=True)
class S3Source:
    label: str

    def read_files(self) -> Files:
        storage = S3Storage(self.label)
        with self._explaining_failures():
            files = storage.files("")
            folders = [] if CONFIG in files else storage.folders("")[-20:]
            nested = [folder for folder in folders if CONFIG in storage.files(folder)]
        if not files and not folders:
            raise refusal(self.label, "nothing is stored there", "Check the bucket and the prefix")
        names = select_files(files, self.label, nested)
        for name in names:
            check_size(name, files[name].num_bytes)
        for name in names:
            yield name, self._read(storage, name)
        if not {(name, files[name]) for name in names} <= storage.files("").items():
            raise _changed(self.label)

    def _read(self, storage: S3Storage, name: str) -> Iterator[bytes]:
        with self._explaining_failures():
            yield from storage.stream(name)

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        """A 503 asks the client to try again, so it is kept for failures that may pass."""
        try:
            yield
        except UnavailableError as error:
            cause = error.__cause__
            if isinstance(cause, PermissionError) or type(cause).__name__ == "NoCredentialsError":
                remedy = "Check the server's keys, which must allow listing and reading"
                raise refusal(self.label, f"S3 denies access ({cause})", remedy) from None
            number = getattr(cause, "errno", None)
            if isinstance(cause, FileNotFoundError) or number == errno.EBUSY:  # s3fs's FileExpired
                raise _changed(self.label) from None
            if number in (errno.EINVAL, errno.ENAMETOOLONG):
                raise refusal(self.label, f"S3 refuses it ({cause})", "Check the URL") from None
            raise


@dataclass(frozen=True)
class UploadSource:
    files: Mapping[str, bytes | BinaryIO]
    """By the client's file names, which only select among them: none becomes a path here."""
    label: str = "upload"

    def read_files(self) -> Files:
        files = {PurePosixPath(name.replace("\\", "/")): self.files[name] for name in self.files}
        if len(files) < len(self.files):
            raise refusal(self.label, "two of its files have the same path", "Send each once")
        # A browser sends a folder's files under the folder's name.
        folders = {path.parent for path in files if path.name == CONFIG}
        outermost = [folder for folder in folders if folders.isdisjoint(folder.parents)]
        folder = outermost[0] if len(outermost) == 1 else PurePosixPath()
        for name in select_from_tree(files, folder, self.label):
            content = files[folder / name]
            file = io.BytesIO(content) if isinstance(content, bytes) else content
            file.seek(0)
            yield name, read_blocks(file)


@dataclass(frozen=True)
class TensorSource:
    """An adapter straight from a trainer."""

    config: Any
    """A `peft.LoraConfig`, or its fields as a mapping."""
    state_dict: Mapping[str, Any]
    """As from `peft.get_peft_model_state_dict`, on any device."""
    label: str = "tensors"

    def read_files(self) -> Files:
        import safetensors.torch  # brings in torch, which the other sources do without
        import torch

        try:
            fields = self.config if isinstance(self.config, Mapping) else self.config.to_dict()
            # Sorted for a stable version, but not within the patterns, where the first match wins.
            ordered = dict(sorted({"peft_type": "LORA", **fields}.items()))
            config = json.dumps(ordered, default=sorted)
        except (AttributeError, TypeError, ValueError) as error:
            cause = f"the config is not a LoraConfig or a mapping of JSON values ({error})"
            raise refusal(self.label, cause, "Pass model.peft_config['default']") from None
        try:
            copies = {
                key: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
                for key, tensor in self.state_dict.items()
            }
            weights = safetensors.torch.save(copies, metadata={"format": "pt"})
        except Exception as error:
            cause = f"the state dict is not a mapping of names to whole, dense tensors ({error})"
            raise refusal(self.label, cause, "Pass peft.get_peft_model_state_dict(model)") from None
        yield CONFIG, [config.encode()]
        yield SAFETENSORS, [weights]


def _changed(label: str) -> AdapterError:
    cause = "its files changed while they were copied"
    return refusal(label, cause, "Try again once they are written")
