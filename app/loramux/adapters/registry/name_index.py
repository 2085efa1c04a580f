"""The one index of a store's names: in the router's memory, and written through to disk.

Any thread may look a name up, without a lock. Changes and collection all run on one thread, one at
a time, so a version cannot gain a name while it is being deleted.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import TypeVar

from loramux.actor import Actor
from loramux.adapters.ref import check_name
from loramux.adapters.registry import history
from loramux.adapters.store.gc_pause import pausing_gc
from loramux.adapters.store.manifest import Manifest, Metadata, Split, Target, list_versions
from loramux.adapters.store.manifest_files import DamagedManifest, manifest_file_name
from loramux.adapters.store.store import AdapterStore
from loramux.errors import LoramuxError, UnavailableError, UnknownAdapterError

MIN_GARBAGE_AGE_S = 60.0
"""A version is stored before a name points to it, so young ones are never collected."""
FULL_SWEEP_INTERVAL_S = 3600.0

Key = tuple[str, str]  # owner, name
Result = TypeVar("Result")

_log = logging.getLogger(__name__)


class NameIndex:
    def __init__(
        self,
        store: AdapterStore,
        min_garbage_age_s: float = MIN_GARBAGE_AGE_S,
        keep_versions: int = 2,
    ) -> None:
        self.store = store
        self._keep_versions = keep_versions
        self._min_garbage_age_s = min_garbage_age_s
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="names")
        self._manifests: dict[str, dict[str, Manifest]] = {}  # by owner, then name
        self._damaged: dict[str, DamagedManifest] = {}  # by file name
        self._referrers: dict[str, set[Key]] = {}  # by version, the names that keep it
        self._splits: dict[Key, Split] = {}
        self._pinned: dict[Key, set[str]] = {}
        self._garbage: set[str] = set()
        self._held = ExitStack()

    async def open(self) -> None:
        """Take the store for this router alone, until `close`, and read its names."""
        await self.change(lambda: self._held.enter_context(self.store.lock()))
        await self.change(self.load)

    async def close(self) -> None:
        """Give the store up, once the changes that were asked for have been written."""
        await asyncio.to_thread(self._writer.shutdown)
        await asyncio.to_thread(self.store.audit.flush)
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
    def pinned(self) -> dict[Key, set[str]]:
        """The version of each pinned name, or the versions that its split names."""
        return self._pinned.copy()

    @property
    def splits(self) -> dict[Key, Split]:
        return self._splits.copy()

    def refers_to(self, version: str) -> bool:
        return version in self._referrers

    def pointing_to(self, version: str) -> list[Key]:
        """The names whose current version this is."""
        keys = self._referrers.get(version, set()).copy()
        return [key for key in keys if (found := self.get(*key)) and found.version == version]

    # Changes. While a router runs, call these through `change`.

    @pausing_gc()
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
        metadata: Metadata | None = None,
        supersedes: str | None = None,
        by: Actor | None = None,
    ) -> Manifest:
        """Give a name a new version: create it, move it, or mend it. None leaves a field as it is.

        If the version that it leaves is `supersedes`, that one is not kept.
        """
        check_name(name)
        self.store.get(version)
        old = self.get(owner, name)
        if old and supersedes and old.version == supersedes:
            old = history.forget_current(old)
        new = history.add_revision(
            history.move(old, owner, name, version), version, source, metadata
        )
        return self._write(_with_flags(new, fingerprint, pinned), by, "adapter.add")

    def divide(
        self, owner: str, name: str, split: Split, fingerprint: str, pinned: bool | None, by: Actor
    ) -> Manifest:
        """Make a name a split. It keeps the history that it has."""
        check_name(name)
        new = history.move(self.get(owner, name), owner, name, split)
        return self._write(_with_flags(new, fingerprint, pinned), by, "adapter.split")

    def restore(self, old: Manifest, target: Target, by: Actor | None = None) -> Manifest:
        """Go back to a kept version, or to the previous split. The history keeps its order."""
        for version in list_versions(target):
            self.store.get(version)
        return self._write(history.move(old, old.tenant, old.name, target), by, "adapter.rollback")

    def remove(self, owner: str, name: str, by: Actor | None = None) -> None:
        """Forget a name, damaged or not. Its versions stay until they are collected."""
        if not self.exists(owner, name):
            raise no_such_name(name)
        with self._recording(by, "adapter.remove", (owner, name), None):
            self.store.manifests.delete(owner, name)
        self._index(owner, name, None)

    def _write(self, manifest: Manifest, by: Actor | None, action: str) -> Manifest:
        owner, name = manifest.tenant, manifest.name
        # Another owner's split keeps its version in the store, but must not show in this history.
        in_splits = (
            {
                revision.version
                for revision in manifest.history
                for key in self._referrers.get(revision.version, ())
                if key[0] == owner and revision.version in list_versions(self._splits.get(key))
            }
            if self._splits
            else set()
        )
        manifest = history.trim(manifest, self._keep_versions, in_splits)
        with self._recording(by, action, (owner, name), manifest):
            self.store.manifests.write(manifest)
        self._index(owner, name, manifest)
        return manifest

    def _recording(
        self, by: Actor | None, action: str, key: Key, new: Manifest | None
    ) -> AbstractContextManager[None]:
        before, after = _describe(self.get(*key)), _describe(new)
        return self.store.audit.recording(
            by, action, tenant=key[0], name=key[1], before=before, after=after
        )

    def _index(self, owner: str, name: str, new: Manifest | None) -> None:
        """What is new goes in before what is old goes out, so no look-up falls in between."""
        key, owned = (owner, name), self._manifests.setdefault(owner, {})
        old, kept = owned.get(name), new.versions if new else set()
        for version in kept:
            self._referrers.setdefault(version, set()).add(key)
            self._garbage.discard(version)
        if new:
            owned[name] = new
        else:
            owned.pop(name, None)
        if new and new.pinned:
            self._pinned[key] = list_versions(new.current)
        else:
            self._pinned.pop(key, None)
        if new and new.split:
            self._splits[key] = new.split
        else:
            self._splits.pop(key, None)
        for version in old.versions - kept if old else ():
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
            await self.change(self.store.audit.flush)  # a full disk may have room again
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


def _with_flags(manifest: Manifest, fingerprint: str, pinned: bool | None) -> Manifest:
    is_pinned = manifest.pinned if pinned is None else pinned
    return manifest.model_copy(update={"fingerprint": fingerprint, "pinned": is_pinned})


def _describe(manifest: Manifest | None) -> dict[str, object] | None:
    """For the audit log."""
    if manifest is None:
        return None
    if manifest.split:
        weights = {side.adapter: side.weight for side in manifest.split}
        return {"split": weights, "pinned": manifest.pinned}
    return {"version": manifest.version, "source": manifest.source, "pinned": manifest.pinned}


def no_such_name(name: str) -> UnknownAdapterError:
    return UnknownAdapterError(f"No adapter is named {name!r}", "name")
