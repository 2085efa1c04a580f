"""An adapter in a folder on this machine, which someone may be writing to."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from loramux.adapters.files import (
    ADAPTER_FILES,
    MODEL_CONFIG,
    check_size,
    list_adapter_files,
    needs_model_config,
    read_blocks,
    refusal,
)
from loramux.adapters.sources.source import Files, changed_meanwhile
from loramux.errors import AdapterError, ForbiddenError


class FileStamp(NamedTuple):
    num_bytes: int
    modified_at_ns: int
    changed_at_ns: int
    """The ctime, which unlike the mtime no copying tool can set to the past."""


FileStamps = dict[str, FileStamp]


def fingerprint_stamps(stamps: FileStamps) -> str:
    """Manifests hold this, so it must stay the same from release to release."""
    states = [(name, *stamp) for name, stamp in stamps.items()]
    return hashlib.sha256(repr(states).encode()).hexdigest()[:16]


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

    def stamp_files(self) -> FileStamps:
        """Changes whenever one of the adapter's files does. It costs a `stat` for each."""
        stamps = {}
        for name in ADAPTER_FILES:
            with suppress(OSError):
                status = (self.folder / name).stat()
                stamps[name] = FileStamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if MODEL_CONFIG in stamps and not needs_model_config(self.folder):
            del stamps[MODEL_CONFIG]
        return stamps

    def read_files(self) -> Files:
        self._confine(self.folder)
        before = self.stamp_files()
        try:
            names = list_adapter_files(self.folder, self.label)
        except OSError as error:
            raise self._unreadable(error) from None
        for name in names:
            yield name, self._read(self.folder / name)
        if self.stamp_files() != before:
            raise changed_meanwhile(self.label)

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
