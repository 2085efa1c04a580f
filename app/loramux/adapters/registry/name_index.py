"""The store's names, as only the router sees them: it writes, indexes and collects."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from loramux.adapters.store.manifests import Manifest
from loramux.adapters.store.store import AdapterStore
from loramux.errors import LoramuxError

MIN_GARBAGE_AGE_S = 60.0
"""A version is stored before a name points to it, so young ones are never collected."""
FULL_SWEEP_INTERVAL_S = 3600.0

Key = tuple[str, str]  # owner, name

_log = logging.getLogger(__name__)


class NameIndex:
    """Reads come from memory. Changes run one at a time, on a thread, and survive cancellation."""

    def __init__(self, store: AdapterStore, min_garbage_age_s: float = MIN_GARBAGE_AGE_S) -> None:
        self.store = store
        self.pinned: dict[Key, str] = {}
        self._min_garbage_age_s = min_garbage_age_s
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="names")
        self._manifests: dict[Key, Manifest] = {}
        self._referrers: dict[str, set[Key]] = {}  # by version, current or previous
        self._garbage: set[str] = set()
        self._held = ExitStack()

    async def load(self) -> None:
        """Take the store for this router alone, until `close`, and read its names."""
        await asyncio.to_thread(lambda: self._held.enter_context(self.store.lock()))
        for manifest in await asyncio.to_thread(self.store.names.all):
            self._index((manifest.tenant, manifest.name), manifest)

    async def close(self) -> None:
        """Give the store up, once the changes that were asked for have been written."""
        await asyncio.to_thread(self._writer.shutdown)
        self._held.close()

    def __len__(self) -> int:
        return len(self._manifests)

    def get(self, owner: str, name: str) -> Manifest | None:
        return self.store.names.get(owner, name)

    def owned_by(self, owner: str) -> list[Manifest]:
        return [each for each in list(self._manifests.values()) if each.tenant == owner]

    def refers_to(self, version: str) -> bool:
        return version in self._referrers

    def pointing_to(self, version: str) -> Iterator[Key]:
        keys = self._referrers.get(version, ())
        return (key for key in keys if self._manifests[key].version == version)

    def disown(self, version: str) -> None:
        """Collect a stored version soon, unless a name refers to it."""
        if not self.refers_to(version):
            self._garbage.add(version)

    async def change(self, owner: str, name: str, write: Callable[[], Manifest]) -> Manifest:
        """Run `write`, which may check anything and then changes this one name in the store."""
        loop = asyncio.get_running_loop()

        def write_and_index() -> Manifest:
            manifest = write()
            stored = self.store.names.get(owner, name)
            # Waited for, so that the next change and any collection see this one.
            asyncio.run_coroutine_threadsafe(index(stored), loop).result()
            return manifest

        async def index(stored: Manifest | None) -> None:
            self._index((owner, name), stored)

        return await loop.run_in_executor(self._writer, write_and_index)

    async def collect_forever(self, in_use: Collection[str]) -> None:
        """Delete versions that no name refers to. `in_use` is a live view of the leased ones."""
        # By then every ingress has told a restarted router which versions it still uses.
        await asyncio.sleep(self._min_garbage_age_s)
        swept_at = -FULL_SWEEP_INTERVAL_S
        while True:
            droppable = any(version not in in_use for version in self._garbage)
            if droppable or time.monotonic() - swept_at > FULL_SWEEP_INTERVAL_S:
                swept_at = time.monotonic()
                try:
                    self._garbage.difference_update(await self._collect(in_use))
                except LoramuxError as error:
                    _log.warning("Old adapter versions could not be collected: %s", error)
            await asyncio.sleep(self._min_garbage_age_s / 6)

    async def _collect(self, in_use: Collection[str]) -> list[str]:
        # No name changes meanwhile, so a version that is droppable cannot gain a lease.
        return await asyncio.get_running_loop().run_in_executor(
            self._writer, lambda: self.store.collect(set(in_use), self._min_garbage_age_s)
        )

    def _index(self, key: Key, manifest: Manifest | None) -> None:
        self.pinned.pop(key, None)
        for version in _versions(self._manifests.pop(key, None)):
            self._referrers[version].remove(key)
            if not self._referrers[version]:
                del self._referrers[version]
                self._garbage.add(version)
        for version in _versions(manifest):
            self._referrers.setdefault(version, set()).add(key)
            self._garbage.discard(version)
        if manifest:
            self._manifests[key] = manifest
            if manifest.pinned:
                self.pinned[key] = manifest.version


def _versions(manifest: Manifest | None) -> set[str]:
    return set(manifest.versions) if manifest else set()
