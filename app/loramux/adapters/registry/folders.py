"""Names that follow a folder under `adapter_dirs`: loaded on first use, and again on a change."""

import asyncio
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor

from loramux.adapters.registry.name_index import NameIndex
from loramux.adapters.sources.access import AdapterDirs
from loramux.adapters.sources.folder import FolderSource
from loramux.adapters.store.manifests import Manifest
from loramux.concurrency.tasks import Tasks
from loramux.config import DEFAULT_TENANT
from loramux.errors import AdapterError, LoramuxError, UnavailableError

POLL_S = 1.0
"""Also how long changed files must hold still: a new config must not meet the old weights."""
WATCH_S = 300.0
"""A folder is polled for this long after a use. After that, the next use checks it first."""

_MARK = "folder:"  # begins the fingerprint of a manifest that follows a folder

_log = logging.getLogger(__name__)


class Folders:
    def __init__(self, dirs: AdapterDirs, names: NameIndex, tasks: Tasks) -> None:
        self.dirs = dirs
        self._names = names
        self._tasks = tasks
        self._used_at: dict[str, float] = {}
        self._refreshing: dict[str, asyncio.Task[None]] = {}
        self._rejected: dict[str, tuple[str, str]] = {}  # name to fingerprint and cause
        # Storing is copying and hashing, which release the GIL. It has its own threads so that a
        # burst of cold adapters delays no other look-up.
        self._copiers = ThreadPoolExecutor(min(16, os.cpu_count() or 1), "folders")

    async def use(self, name: str) -> None:
        """Bring the shared name up to date, if a folder stands behind it."""
        manifest = self._names.get(DEFAULT_TENANT, name)
        if manifest and not manifest.fingerprint.startswith(_MARK):
            return
        if manifest is None or name not in self._used_at:
            await asyncio.shield(self._refresh_once(name))
        if self._names.get(DEFAULT_TENANT, name):
            self._used_at[name] = time.monotonic()

    def failure(self, name: str) -> str | None:
        """Why the folder, as it is now, could not be loaded."""
        fingerprint, cause = self._rejected.get(name, ("", ""))
        return cause if cause and self._inspect(name)[1] == fingerprint else None

    async def watch_forever(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            for name, used_at in list(self._used_at.items()):
                if time.monotonic() - used_at > WATCH_S:
                    del self._used_at[name]
            if self._used_at:
                for name in await asyncio.to_thread(self._find_changed, list(self._used_at)):
                    self._refresh_once(name)

    def _find_changed(self, names: list[str]) -> list[str]:
        return [
            name
            for name in names
            if (manifest := self._names.get(DEFAULT_TENANT, name))
            and manifest.fingerprint.startswith(_MARK)
            and self._inspect(name)[1] not in ("", manifest.fingerprint)
        ]

    def _inspect(self, name: str) -> tuple[FolderSource | None, str]:
        source = self.dirs.find(name)
        return source, _MARK + source.fingerprint() if source else ""

    def _refresh_once(self, name: str) -> asyncio.Task[None]:
        """Everybody who wants the same folder waits for the same copy."""
        if name not in self._refreshing:
            task = self._refreshing[name] = self._tasks.spawn(self._refresh(name))
            task.add_done_callback(lambda _: self._refreshing.pop(name))
        return self._refreshing[name]

    async def _refresh(self, name: str) -> None:
        source, fingerprint = await asyncio.to_thread(self._inspect, name)
        manifest = self._names.get(DEFAULT_TENANT, name)
        if source is None or (manifest and manifest.fingerprint == fingerprint):
            return
        rejected_fingerprint, cause = self._rejected.get(name, ("", ""))
        if rejected_fingerprint == fingerprint:
            if manifest is None:
                raise AdapterError(cause, "model")
            return
        if manifest:
            await asyncio.sleep(POLL_S)
        try:
            await self._store(name, source, fingerprint)
        except LoramuxError as error:
            cause = f"Adapter {name!r}: {error.message}"
            if isinstance(error, AdapterError):
                self._rejected[name] = fingerprint, cause
            if manifest is None:
                raise type(error)(cause, "model") from None
            _log.warning("%s. Its last good version goes on serving.", cause)

    async def _store(self, name: str, source: FolderSource, fingerprint: str) -> None:
        store = self._names.store

        def check_unchanged() -> None:
            if self._inspect(name)[1] != fingerprint:
                raise UnavailableError("its files are still being written")

        def copy() -> str:
            check_unchanged()
            version = store.put(source).version
            check_unchanged()
            return version

        def point() -> Manifest:
            current = self._names.get(DEFAULT_TENANT, name)
            if current and not current.fingerprint.startswith(_MARK):
                return current  # registered over HTTP in the meantime
            return store.names.point(
                DEFAULT_TENANT, name, version, source=source.label, fingerprint=fingerprint
            )

        version = await asyncio.get_running_loop().run_in_executor(self._copiers, copy)
        await self._names.change(DEFAULT_TENANT, name, point)
        self._rejected.pop(name, None)
