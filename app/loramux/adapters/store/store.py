"""The store: its own copy of every adapter, under the hash of its content.

store.json                     the format and the base model
names/<hash>.json              one manifest for each tenant's name
versions/<version>/            the adapter's files, and version.json, which appears last
scratch/                       writes under way (in a folder; S3 needs none)
lock                           held by the process that changes names (in a folder)
"""

import hashlib
import json
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from loramux.adapters.files import check_size
from loramux.adapters.peft.reader import read_adapter
from loramux.adapters.peft.summary import AdapterSummary, summarize
from loramux.adapters.ref import AdapterRef
from loramux.adapters.sources.composition import CompositionSource
from loramux.adapters.sources.source import Source
from loramux.adapters.storage import open_storage, reporting
from loramux.adapters.store.lock import lock_store
from loramux.adapters.store.manifests import Names
from loramux.errors import SettingsError, UnknownAdapterError
from loramux.models.checkpoint import Checkpoint

FORMAT = 1

Vet = Callable[[Path, int], None]
"""A further check of an adapter's folder, given its vocabulary's size. Raises `AdapterError`."""

_HEADER, _RECORD = "store.json", "version.json"
_VERSION = re.compile(r"[0-9a-f]{32}")
_BASE_SHAPE = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_layers")
_UNFINISHED_FOR_S = 3600  # before a version without its record counts as abandoned


@dataclass(frozen=True)
class StoredVersion:
    version: str
    summary: AdapterSummary


class _Record(BaseModel):
    """The format of version.json. Its time of modification is when the version was last put."""

    file_bytes: dict[str, int]
    summary: AdapterSummary


class AdapterStore:
    """Any thread of any process may `put`. One process alone changes `names` and collects."""

    def __init__(
        self,
        root: str,
        base: Checkpoint,
        *,
        model: str,
        durable: bool = True,
        vet: Vet | None = None,
    ) -> None:
        """Open or create the store at `root`, a folder or an S3 URL, for the base `model`."""
        self._vet = vet
        self._base = base
        self._storage = open_storage(root, durable)
        self._claim(model)
        self.names = Names(self._storage, self.get)

    def lock(self) -> AbstractContextManager[None]:
        """Held by the process that changes `names`. Raises `SettingsError` if another has it."""
        return lock_store(self._storage.root)

    def put(self, source: Source) -> StoredVersion:
        """Copy an adapter in, check the copy, and return its version. No name moves."""
        with self._copy(source) as (scratch, version):
            folder = f"versions/{version}"
            if record := self._read_record(version):
                self._storage.write(f"{folder}/{_RECORD}", record.model_dump_json().encode())
            # Asked again, because collection may have taken it before it was marked as new.
            if record is None or self._read_record(version) is None:
                record = self._examine(scratch)
                with reporting(scratch):
                    (scratch / _RECORD).write_bytes(record.model_dump_json().encode())
                self._storage.publish(scratch, folder, last=_RECORD)
            return StoredVersion(version, record.summary)

    def check(self, source: Source) -> StoredVersion:
        """What `put` would return or raise, keeping nothing."""
        with self._copy(source) as (scratch, version):
            return StoredVersion(version, self._examine(scratch).summary)

    def get(self, version: str) -> StoredVersion:
        record = self._read_record(version) if _VERSION.fullmatch(version) else None
        if record is None:
            raise _unknown(version)
        return StoredVersion(version, record.summary)

    def ref(self, version: str) -> AdapterRef:
        """Where an engine finds a version. This does not look whether it is there."""
        if not _VERSION.fullmatch(version):
            raise _unknown(version)
        return AdapterRef(version, f"{self._storage.root}/versions/{version}")

    def composition(self, parts: Sequence[tuple[str, float]]) -> Source:
        """The weighted sum of stored versions, given as (version, weight), to `put` or `check`."""
        refs = [(self.ref(version), weight) for version, weight in parts]
        return CompositionSource(refs, self._base)

    def collect(self, in_use: Collection[str], min_age_s: float = 60.0) -> list[str]:
        """Delete and return the versions that nothing needs.

        A version is kept while it is a name's current or previous one, or is `in_use`, or was put
        less than `min_age_s` ago, which leaves its sender the time to name it.
        """

        def is_idle(version: str) -> bool:
            if version in in_use or self.names.refers_to(version):
                return False
            files = self._storage.files(f"versions/{version}")
            age_s = time.time() - max((file.modified_at for file in files.values()), default=0.0)
            return age_s >= (min_age_s if _RECORD in files else _UNFINISHED_FOR_S)

        def delete_if_idle(version: str) -> bool:
            if is_still_idle := is_idle(version):
                self._storage.delete(f"versions/{version}")
            return is_still_idle

        self._storage.sweep()
        idle = list(filter(is_idle, filter(_VERSION.fullmatch, self._storage.folders("versions"))))
        if idle:
            # Where no lock keeps a second server out, it must still not lose its adapters.
            self.names.refresh()
        return [version for version in idle if self.names.if_unreferenced(version, delete_if_idle)]

    @contextmanager
    def _copy(self, source: Source) -> Iterator[tuple[Path, str]]:
        """Yield a private copy and its version. The bytes hashed are the very bytes written."""
        scratch = self._storage.new_scratch_folder()
        try:
            digests = {}
            for name, blocks in source.read_files():
                digest = hashlib.sha256()
                with reporting(self._storage.root), (scratch / name).open("wb") as file:
                    num_bytes = 0
                    for block in blocks:
                        num_bytes += len(block)
                        check_size(name, num_bytes)
                        digest.update(block)
                        file.write(block)
                digests[name] = digest.hexdigest()
            listing = "".join(f"{digests[name]}  {name}\n" for name in sorted(digests))
            yield scratch, hashlib.sha256(listing.encode()).hexdigest()[:32]
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _examine(self, folder: Path) -> _Record:
        weights = read_adapter(str(folder), self._base)
        summary = summarize(folder, weights, self._base.spec)
        if self._vet:
            self._vet(folder, weights.vocab_size)
        file_bytes = {file.name: file.stat().st_size for file in folder.iterdir()}
        return _Record(file_bytes=file_bytes, summary=summary)

    def _read_record(self, version: str) -> _Record | None:
        """None unless the version is whole. Putting its content again mends one that is not."""
        (content,) = self._storage.read([f"versions/{version}/{_RECORD}"])
        if content is None:
            return None
        try:
            record = _Record.model_validate_json(content)
        except ValidationError:
            return None
        files = self._storage.files(f"versions/{version}")
        sizes = {name: file.num_bytes for name, file in files.items()}
        return record if record.file_bytes.items() <= sizes.items() else None

    def _claim(self, model: str) -> None:
        """Record the base model in a new store, and refuse an old one that has another."""
        folder = Path(model).expanduser()
        ours = {"model": str(folder.resolve()) if folder.is_dir() else model}
        ours |= {name: getattr(self._base.spec, name) for name in _BASE_SHAPE}
        (content,) = self._storage.read([_HEADER])
        if content is None:
            text = json.dumps({"format": FORMAT, "base": ours}, indent=2)
            self._storage.write(_HEADER, f"{text}\n".encode())
            return
        place = f"{self._storage.root}/{_HEADER}"
        try:
            header = json.loads(content)
            stored_format = header["format"]
            theirs = dict(header["base"]) if stored_format == FORMAT else {}
        except (ValueError, TypeError, KeyError):
            raise SettingsError(f"{place} is not a loramux store's", "state_dir") from None
        if stored_format != FORMAT:
            raise SettingsError(
                f"{place} is of format {stored_format}, and this release reads format {FORMAT}. "
                "Upgrade loramux, or choose another state_dir",
                "state_dir",
            )
        for name, value in ours.items():
            if theirs.get(name) != value:
                raise SettingsError(
                    f"This state_dir holds adapters for another base: its {name} is "
                    f"{theirs.get(name)!r}, not {value!r}. Choose another state_dir or, if the "
                    f"same weights have only moved, edit {place}",
                    "state_dir",
                )


def _unknown(version: str) -> UnknownAdapterError:
    return UnknownAdapterError(f"The store has no adapter version {version[:80]!r}", "model")
