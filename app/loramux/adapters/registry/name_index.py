"""The one index of a store's names: in the router's memory, and written through to disk.

Any thread may look a name up, without a lock. Changes and collection all run on one thread, one at
a time, so a version cannot gain a name while it is being deleted.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from loramux.adapters.ref import check_name
from loramux.adapters.store.manifests import DamagedManifest, Manifest, manifest_file_name
from loramux.adapters.store.store import AdapterStore
from loramux.errors import AdapterError, LoramuxError, UnavailableError, UnknownAdapterError

MIN_GARBAGE_AGE_S = 60.0
"""A version is stored before a name points to it, so young ones are never collected."""
FULL_SWEEP_INTERVAL_S = 3600.0

Key = tuple[str, str]  # owner, name
Result = TypeVar("Result")

_log = logging.getLogger(__name__)


class NameIndex:
    def __init__(self, store: AdapterStore, min_garbage_age_s: float = MIN_GARBAGE_AGE_S) -> None:
        self.store = store
        self._min_garbage_age_s = min_garbage_age_s
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="names")
        self._manifests: dict[str, dict[str, Manifest]] = {}  # by owner, then name
        self._damaged: dict[str, DamagedManifest] = {}  # by file name
        self._referrers: dict[str, set[Key]] = {}  # by version, current or previous
        self._pinned: dict[Key, str] = {}
        self._garbage: set[str] = set()
        self._held = ExitStack()

    async def open(self) -> None:
        """Take the store for this router alone, until `close`, and read its names."""
        await self.change(lambda: self._held.enter_context(self.store.lock()))
        await self.change(self.load)

    async def close(self) -> None:
        """Give the store up, once the changes that were asked for have been written."""
        await asyncio.to_thread(self._writer.shutdown)
        self._held.close()

    async def change(self, write: Callable[[], Result]) -> Result:
        """Run `write` on the thread that makes changes. Once begun, it survives cancellation."""
        return await asyncio.get_running_loop().run_in_executor(self._writer, write)

    async def add_missing_markers(self) -> None:
        """One at a time, so that other changes do not wait for all the names of an old store."""

        def mark(manifest: Manifest) -> None:
            if self.get(manifest.tenant, manifest.name):  # unless it was removed meanwhile
                self.store.manifests.mark(manifest)

        for manifest in await self.change(self.store.manifests.unmarked):
            await self.change(partial(mark, manifest))

    # Look-ups. Each copies what it walks through, since the other thread may be changing it.

    def __len__(self) -> int:
        return sum(map(len, self._manifests.copy().values()))

    def get(self, owner: str, name: str) -> Manifest | None:
        """None also for a name whose manifest is damaged; `find` tells the two apart."""
        return self._manifests.get(owner, {}).get(name)

    def find(self, owner: str, name: str) -> Manifest | None:
        """Like `get`, but a damaged manifest raises `UnavailableError`."""
        if damaged := self.damage(owner, name):
            raise UnavailableError(damaged.message, "model")
        return self.get(owner, name)

    def damage(self, owner: str, name: str) -> DamagedManifest | None:
        return self._damaged.get(manifest_file_name(owner, name)) if self._damaged else None

    def exists(self, owner: str, name: str) -> bool:
        return bool(self.get(owner, name) or self.damage(owner, name))

    def owners(self) -> list[str]:
        return [owner for owner, owned in self._manifests.copy().items() if owned]

    def owned_by(self, owner: str) -> dict[str, Manifest]:
        return self._manifests.get(owner, {}).copy()

    def damaged_names(self, owner: str) -> dict[str, DamagedManifest]:
        damaged = self._damaged.copy().values()
        return {each.name: each for each in damaged if each.name and each.tenant == owner}

    @property
    def pinned(self) -> dict[Key, str]:
        """The version of each pinned name."""
        return self._pinned.copy()

    def refers_to(self, version: str) -> bool:
        return version in self._referrers

    def pointing_to(self, version: str) -> list[Key]:
        """The names whose current version this is."""
        keys = self._referrers.get(version, set()).copy()
        return [key for key in keys if (found := self.get(*key)) and found.version == version]

    # Changes. While a router runs, call these through `change`.

    def load(self) -> None:
        manifests, self._damaged = self.store.manifests.read_all()
        for manifest in manifests:
            self._index(manifest.tenant, manifest.name, manifest)
        for damaged in self._damaged.values():
            _log.error("%s. No version is collected until then.", damaged.message)

    def point(
        self,
        owner: str,
        name: str,
        version: str,
        *,
        source: str = "",
        fingerprint: str = "",
        pinned: bool | None = None,
        supersedes: str | None = None,
    ) -> Manifest:
        """Create a name, move it, or mend it. `pinned=None` leaves the flag as it is.

        The version that it leaves becomes its previous one, unless that is `supersedes`.
        """
        check_name(name)
        self.store.get(version)
        old = self.get(owner, name)
        fields = {} if old is None else old.model_dump()
        if old and old.version not in (version, supersedes):
            fields |= {"previous": old.version, "previous_source": old.source}
        elif old and old.previous == version:
            fields |= {"previous": None, "previous_source": ""}
        if pinned is not None:
            fields["pinned"] = pinned
        fields |= {"tenant": owner, "name": name, "version": version, "source": source}
        fields |= {"fingerprint": fingerprint, "updated_at": time.time()}
        return self._write(Manifest(**fields))

    def rollback(self, owner: str, name: str) -> Manifest:
        """Exchange the current version and the previous one."""
        old = self.find(owner, name)
        if old is None:
            raise no_such_name(name)
        if old.previous is None:
            raise AdapterError(f"The adapter {name!r} has no previous version", "name")
        self.store.get(old.previous)
        changes = {
            "version": old.previous,
            "source": old.previous_source,
            "previous": old.version,
            "previous_source": old.source,
            "updated_at": time.time(),
        }
        return self._write(old.model_copy(update=changes))

    def remove(self, owner: str, name: str) -> None:
        """Forget a name, damaged or not. Its versions stay until they are collected."""
        if not self.exists(owner, name):
            raise no_such_name(name)
        self.store.manifests.delete(owner, name)
        self._index(owner, name, None)

    def _write(self, manifest: Manifest) -> Manifest:
        self.store.manifests.write(manifest)
        self._index(manifest.tenant, manifest.name, manifest)
        return manifest

    def _index(self, owner: str, name: str, new: Manifest | None) -> None:
        """What is new goes in before what is old goes out, so no look-up falls in between."""
        key, owned = (owner, name), self._manifests.setdefault(owner, {})
        old, kept = owned.get(name), new.versions if new else []
        for version in kept:
            self._referrers.setdefault(version, set()).add(key)
            self._garbage.discard(version)
        if new:
            owned[name] = new
        else:
            owned.pop(name, None)
        if new and new.pinned:
            self._pinned[key] = new.version
        else:
            self._pinned.pop(key, None)
        for version in set(old.versions).difference(kept) if old else ():
            self._referrers[version].remove(key)
            if not self._referrers[version]:
                del self._referrers[version]
                self._garbage.add(version)
        if self._damaged:
            self._damaged.pop(manifest_file_name(owner, name), None)

    # Collection.

    def disown(self, version: str) -> None:
        """Collect a stored version soon, unless a name refers to it."""
        if not self.refers_to(version):
            self._garbage.add(version)

    async def collect_forever(self, in_use: Collection[str]) -> None:
        """`in_use` is a live view of the versions that running requests hold."""
        # By then every ingress has told a restarted router which versions it still uses.
        await asyncio.sleep(self._min_garbage_age_s)
        swept_at = -FULL_SWEEP_INTERVAL_S
        while True:
            has_garbage = any(version not in in_use for version in self._garbage.copy())
            if has_garbage or time.monotonic() - swept_at > FULL_SWEEP_INTERVAL_S:
                swept_at = time.monotonic()
                try:
                    await self.change(lambda: self.collect(set(in_use), self._min_garbage_age_s))
                except LoramuxError as error:
                    _log.warning("Old adapter versions could not be collected: %s", error)
            await asyncio.sleep(self._min_garbage_age_s / 6)

    def collect(self, in_use: Collection[str], min_age_s: float = MIN_GARBAGE_AGE_S) -> list[str]:
        """Delete and return the versions that have no name, are not `in_use`, and are not young."""
        if self._damaged:  # any version might be one that a damaged manifest named
            return []
        self.store.sweep()
        garbage, stored = self._garbage.copy(), self.store.list_versions()
        unneeded = [
            version
            for version in stored
            if not (version in in_use or self.refers_to(version))
            and self.store.is_older(version, min_age_s)
        ]
        # The disk can hold names that this index lacks: of a write that timed out and yet landed,
        # or of a second server, where no lock keeps one out.
        on_disk = self.store.manifests.read_all()[0] if unneeded else []
        named = {version for manifest in on_disk for version in manifest.versions}
        deleted = []
        for version in unneeded:
            if version not in named and self.store.is_older(version, min_age_s):  # still
                self.store.delete(version)
                deleted.append(version)
        self._garbage.difference_update(deleted, garbage.difference(stored))
        return deleted


def no_such_name(name: str) -> UnknownAdapterError:
    return UnknownAdapterError(f"No adapter is named {name!r}", "name")
