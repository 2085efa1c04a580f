"""Names on disk. Each has a manifest, a small file that says what it serves.

Each also has a marker, a second file that holds only the tenant and the name. It tells a deleted
manifest from a name that never was, and says whose a damaged one is. Without it, a tenant that lost
a manifest would silently get the shared adapter of the same name.
"""

import hashlib
import json
from contextlib import suppress
from typing import NamedTuple

from loramux.adapters.checksums import Record
from loramux.adapters.storage import FileInfo, Storage
from loramux.adapters.store.manifest import Manifest, parse_manifest
from loramux.errors import UnavailableError


class DamagedManifest(NamedTuple):
    message: str
    tenant: str | None = None
    name: str | None = None
    """These are unknown without a marker, which release 0.1.0 did not write."""


class _Marker(Record):
    tenant: str
    name: str


def manifest_file_name(tenant: str, name: str) -> str:
    """By hash, since a name may be long, hold slashes, or differ from another only in case."""
    return f"{hashlib.sha256(json.dumps([tenant, name]).encode()).hexdigest()[:32]}.json"


class ManifestFiles:
    """For one thread of one process. `NameIndex` holds what they say in memory."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._unchanged: dict[str, tuple[FileInfo, Manifest]] = {}  # saves reading a file again
        self._marked: set[str] = set()

    def read_all(self) -> tuple[list[Manifest], dict[str, DamagedManifest]]:
        """The sound manifests, and the damaged ones by `manifest_file_name`."""
        listing = self._storage.files("names")
        self._marked = set(self._storage.file_names("markers"))
        sound = {
            file: (info, manifest)
            for file, (info, manifest) in self._unchanged.items()
            if listing.get(file) == info
        }
        unread = [
            file
            for file in {*listing, *self._marked}
            if file.endswith(".json") and file not in sound
        ]
        damaged = {}
        contents = self._storage.read([f"names/{file}" for file in unread])
        for file, content in zip(unread, contents, strict=True):
            manifest = parse_manifest(content) if file in listing else None
            if manifest and manifest_file_name(manifest.tenant, manifest.name) == file:
                sound[file] = listing[file], manifest
            else:
                damaged[file] = self._describe_damage(file, is_missing=content is None)
        self._unchanged = sound
        return [manifest for _, manifest in sound.values()], damaged

    def write(self, manifest: Manifest) -> None:
        file = manifest_file_name(manifest.tenant, manifest.name)
        self._unchanged.pop(file, None)
        self._storage.write(f"names/{file}", manifest.to_bytes())
        self.mark(manifest)

    def unmarked(self) -> list[Manifest]:
        """Those that `read_all` found without a marker, as release 0.1.0 left them."""
        return [each for file, (_, each) in self._unchanged.items() if file not in self._marked]

    def mark(self, manifest: Manifest) -> None:
        """A name works without its marker, so a failure to write one is not reported."""
        file = manifest_file_name(manifest.tenant, manifest.name)
        if file not in self._marked:
            with suppress(UnavailableError):
                marker = _Marker(tenant=manifest.tenant, name=manifest.name)
                self._storage.write(f"markers/{file}", marker.to_bytes())
                self._marked.add(file)

    def delete(self, tenant: str, name: str) -> None:
        """The marker goes first, as it came last: a kill in between must not look like damage."""
        file = manifest_file_name(tenant, name)
        self._marked.discard(file)
        self._storage.delete(f"markers/{file}")
        self._storage.delete(f"names/{file}")

    def _describe_damage(self, file: str, is_missing: bool) -> DamagedManifest:
        message = (
            f"The adapter store is damaged: the manifest {self._storage.root}/names/{file} "
            f"{'is missing' if is_missing else 'has been changed or cut short'}. Add its adapter "
            "again, or remove the name"
        )
        marker = _Marker.from_bytes(self._storage.read([f"markers/{file}"])[0])
        if marker is None:
            return DamagedManifest(message)
        return DamagedManifest(message, marker.tenant, marker.name)
