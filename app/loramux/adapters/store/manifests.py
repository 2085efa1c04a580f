"""Names, each a pointer to a version, kept as one small file apiece."""

import hashlib
import json
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from loramux.adapters.ref import check_name
from loramux.adapters.storage import FileInfo, Storage
from loramux.errors import AdapterError, UnavailableError, UnknownAdapterError

logger = logging.getLogger(__name__)


class Manifest(BaseModel):
    """One name of one tenant. This is also the format of its file."""

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    tenant: str
    name: str
    version: str
    previous: str | None = None
    pinned: bool = False
    source: str = ""
    fingerprint: str = ""
    """Of the watched folder that was last taken in. A rollback keeps it, and so holds."""
    previous_source: str = ""
    updated_at: float

    @property
    def versions(self) -> list[str]:
        return [self.version, self.previous] if self.previous else [self.version]


class Names:
    """Only one process may change names. Changes queue on a lock; lookups take none."""

    def __init__(self, storage: Storage, require_version: Callable[[str], object]) -> None:
        self._storage = storage
        self._require_version = require_version
        self._lock = threading.RLock()
        self._is_loaded = False
        self._manifests: dict[tuple[str, str], Manifest] = {}
        self._read: dict[str, tuple[FileInfo, Manifest]] = {}
        self._references: Counter[str] = Counter()
        self._damaged_paths: set[str] = set()

    def get(self, tenant: str, name: str) -> Manifest | None:
        """From memory once `load` has run; until then, from the name's file."""
        if self._is_loaded and (manifest := self._manifests.get((tenant, name))):
            return manifest
        path = _path(tenant, name)
        if self._is_loaded and path not in self._damaged_paths:
            return None
        (content,) = self._storage.read([path])
        return None if content is None else self._parse(path, content)

    def load(self) -> None:
        """Read every manifest, once. A damaged one fails its own name and no other."""
        if not self._is_loaded:
            with self._lock:
                if not self._is_loaded:
                    self.refresh()

    def refresh(self) -> None:
        """Read the manifests whose files have changed since they were last read."""
        with self._lock:
            listing = self._storage.files("names")
            files = {f"names/{name}": listing[name] for name in listing if name.endswith(".json")}
            known = {
                path: entry for path, entry in self._read.items() if files.get(path) == entry[0]
            }
            paths, damaged = [path for path in files if path not in known], set()
            for path, content in zip(paths, self._storage.read(paths), strict=True):
                try:
                    if content is not None:
                        known[path] = files[path], self._parse(path, content)
                except UnavailableError as error:
                    logger.error("%s No version is collected until then.", error)
                    damaged.add(path)
            self._read, self._damaged_paths = known, damaged
            self._manifests = {(entry.tenant, entry.name): entry for _, entry in known.values()}
            self._references = Counter(
                version for manifest in self._manifests.values() for version in manifest.versions
            )
            self._is_loaded = True

    def all(self, tenant: str | None = None) -> list[Manifest]:
        """Sorted by tenant, then name."""
        self.load()
        manifests = self._manifests.copy()
        return [manifests[key] for key in sorted(manifests) if tenant in (None, key[0])]

    def point(
        self,
        tenant: str,
        name: str,
        version: str,
        *,
        source: str = "",
        fingerprint: str = "",
        pinned: bool | None = None,
    ) -> Manifest:
        """Create a name or move it. `pinned=None` leaves the flag as it is."""
        check_name(name)
        with self._lock:
            self._require_version(version)
            is_damaged = _path(tenant, name) in self._damaged_paths
            old = None if is_damaged else self.get(tenant, name)
            fields = {} if old is None else old.model_dump()
            if old is not None and old.version != version:
                fields |= {"previous": old.version, "previous_source": old.source}
            if pinned is not None:
                fields["pinned"] = pinned
            fields |= {"tenant": tenant, "name": name, "version": version, "source": source}
            fields |= {"fingerprint": fingerprint, "updated_at": time.time()}
            return self._write(old, Manifest(**fields))

    def rollback(self, tenant: str, name: str) -> Manifest:
        """Exchange the current version and the previous one."""
        with self._lock:
            old = self._require(tenant, name)
            if old.previous is None:
                raise AdapterError(f"The adapter {name!r} has no previous version", "name")
            self._require_version(old.previous)
            changes = {
                "version": old.previous,
                "source": old.previous_source,
                "previous": old.version,
                "previous_source": old.source,
                "updated_at": time.time(),
            }
            return self._write(old, old.model_copy(update=changes))

    def remove(self, tenant: str, name: str) -> Manifest:
        """Forget a name. Its versions stay until they are collected."""
        with self._lock:
            old = self._require(tenant, name)
            self._storage.delete(_path(tenant, name))
            self._manifests.pop((tenant, name), None)
            self._release(old)
            return old

    def refers_to(self, version: str) -> bool:
        self.load()
        return version in self._references

    def if_unreferenced(self, version: str, action: Callable[[str], bool]) -> bool:
        """Return `action(version)` if surely no name has that version, while none can take it."""
        with self._lock:
            return not (self.refers_to(version) or self._damaged_paths) and action(version)

    def _require(self, tenant: str, name: str) -> Manifest:
        manifest = self.get(tenant, name)
        if manifest is None:
            raise UnknownAdapterError(f"There is no adapter named {name!r}", "name")
        return manifest

    def _write(self, old: Manifest | None, new: Manifest) -> Manifest:
        path = _path(new.tenant, new.name)
        # Counted first: a write that timed out may still have landed.
        self._references.update(new.versions)
        self._read.pop(path, None)
        self._storage.write(path, new.model_dump_json().encode())
        self._manifests[new.tenant, new.name] = new
        self._damaged_paths.discard(path)
        if old is not None:
            self._release(old)
        return new

    def _release(self, manifest: Manifest) -> None:
        for version in manifest.versions:
            self._references[version] -= 1
            if self._references[version] <= 0:
                del self._references[version]

    def _parse(self, path: str, content: bytes) -> Manifest:
        try:
            return Manifest.model_validate_json(content)
        except ValidationError:
            raise UnavailableError(
                f"The manifest {self._storage.root}/{path} is damaged. Restore it, or add its "
                "adapter again."
            ) from None


def _path(tenant: str, name: str) -> str:
    """By hash, since a name may be long, hold slashes, or differ from another only in case."""
    return f"names/{hashlib.sha256(json.dumps([tenant, name]).encode()).hexdigest()[:32]}.json"
