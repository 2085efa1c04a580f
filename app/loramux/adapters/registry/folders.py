"""Names that follow a folder under `adapter_dirs`.

A folder is copied into the store when a request first names it. While it is in use it is polled,
and once `SaveDetector` finds a new save complete, that is copied too and the name moves to it.
"""

import asyncio
import logging
import time
from concurrent.futures import Executor
from typing import NamedTuple

from loramux.adapters.peft.summary import log_warnings
from loramux.adapters.registry.name_index import NameIndex
from loramux.adapters.registry.save_detector import SaveDetector
from loramux.adapters.sources.access import AdapterDirs
from loramux.adapters.sources.folder import FileStamps, FolderSource, fingerprint_stamps
from loramux.adapters.store.manifest import Manifest
from loramux.adapters.store.store import StoredVersion
from loramux.concurrency.tasks import Tasks
from loramux.errors import AdapterError, LoramuxError, UnavailableError

POLL_S = 1.0
"""Also how long a folder must be still after a save that has rewritten every file."""
PATIENCE_S = 10.0
"""How long it must be still after one that has not."""
WATCH_S = 300.0
"""A folder is polled for this long after a use. After that, the next use checks it first."""

_MARK = "folder:"  # begins the fingerprint of a manifest that follows a folder
_STILL_WRITTEN = "its files are still being written"

_log = logging.getLogger(__name__)


class _Snapshot(NamedTuple):
    source: FolderSource
    stamps: FileStamps
    fingerprint: str


class _Failure(NamedTuple):
    fingerprint: str
    message: str
    is_final: bool
    """The files are at fault, so there is no use in trying again until they change."""


class Folders:
    """Those of one owner."""

    def __init__(
        self, owner: str, dirs: AdapterDirs, names: NameIndex, copiers: Executor, tasks: Tasks
    ) -> None:
        self.dirs = dirs
        self._owner = owner
        self._names = names
        self._tasks = tasks
        self._used_at: dict[str, float] = {}
        self._saves: dict[str, SaveDetector] = {}
        self._loaded: dict[str, str] = {}  # the version that each one's last save became
        self._refreshing: dict[str, asyncio.Task[None]] = {}
        self._failures: dict[str, _Failure] = {}
        self._copiers = copiers

    async def use(self, name: str) -> None:
        """Bring the name up to date, if a folder stands behind it."""
        manifest = self._manifest(name)
        if manifest and not _follows_folder(manifest):
            return
        if manifest is None or name not in self._used_at:
            await asyncio.shield(self._refresh_once(name))
        if self._manifest(name):
            self._used_at[name] = time.monotonic()

    def source_of(self, manifest: Manifest) -> FolderSource | None:
        return self.dirs.find(manifest.name) if _follows_folder(manifest) else None

    def failure(self, name: str) -> str | None:
        """Why the folder, as it is now, could not be loaded. This blocks."""
        failure, manifest = self._failures.get(name), self._manifest(name)
        if failure is None or (manifest and not _follows_folder(manifest)):
            return None
        snapshot = self._inspect(name)
        return failure.message if snapshot and snapshot.fingerprint == failure.fingerprint else None

    async def watch_forever(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            for name, used_at in list(self._used_at.items()):
                if time.monotonic() - used_at > WATCH_S:
                    del self._used_at[name]
            for name in self._saves.keys() - self._used_at.keys() - self._refreshing.keys():
                del self._saves[name]
                self._loaded.pop(name, None)
            if self._used_at:
                for name in await asyncio.to_thread(self._find_changed, list(self._used_at)):
                    self._refresh_once(name)

    def _manifest(self, name: str) -> Manifest | None:
        """None for a damaged one too, which the folder then replaces."""
        return self._names.get(self._owner, name)

    def _find_changed(self, names: list[str]) -> list[str]:
        return [
            name
            for name in names
            if (manifest := self._manifest(name))
            and _follows_folder(manifest)
            and (snapshot := self._inspect(name))
            and snapshot.fingerprint != manifest.fingerprint
        ]

    def _inspect(self, name: str) -> _Snapshot | None:
        if (source := self.dirs.find(name)) is None:
            return None
        stamps = source.stamp_files()
        return _Snapshot(source, stamps, _MARK + fingerprint_stamps(stamps))

    def _refresh_once(self, name: str) -> asyncio.Task[None]:
        """Everybody who wants the same folder waits for the same copy."""
        if name not in self._refreshing:
            task = self._refreshing[name] = self._tasks.spawn(self._refresh(name))
            task.add_done_callback(lambda _: self._end_refresh(name))
        return self._refreshing[name]

    def _end_refresh(self, name: str) -> None:
        """Watched at once: a poll that came before `use` resumes would forget the folder's save."""
        del self._refreshing[name]
        if self._manifest(name):
            self._used_at.setdefault(name, time.monotonic())

    async def _refresh(self, name: str) -> None:
        snapshot = await self._wait_for_save(name)
        if snapshot is None:
            return
        try:
            await self._store(name, snapshot)
        except LoramuxError as error:
            message, is_final = (
                f"Adapter {name!r}: {error.message}",
                isinstance(error, AdapterError),
            )
            self._failures[name] = _Failure(snapshot.fingerprint, message, is_final)
            if is_final:
                self._saves[name].accept()
                self._loaded.pop(name, None)
            if self._manifest(name) is None:
                error.args, error.message, error.param = (message,), message, "model"
                raise
            _log.warning("%s. Its last good version goes on serving.", message.rstrip("."))
        else:
            self._failures.pop(name, None)
            self._saves[name].accept()

    async def _wait_for_save(self, name: str) -> _Snapshot | None:
        """The folder, once it holds a finished save that is new. None if there is none yet.

        A name that has a version waits only briefly, since that version can serve meanwhile.
        """
        started_s, is_first_look = time.monotonic(), True
        while snapshot := await asyncio.to_thread(self._inspect, name):
            manifest, failure = self._manifest(name), self._failures.get(name)
            save, now_s = self._look(name, snapshot.stamps), time.monotonic()
            if failure and failure.is_final and failure.fingerprint == snapshot.fingerprint:
                if manifest is None:
                    raise AdapterError(failure.message, "model")
                break
            if manifest and manifest.fingerprint == snapshot.fingerprint:
                save.accept()
                break
            # A trainer's new folder is asked for the moment it is saved, and must load at once.
            if save.is_over(now_s) or (manifest is None and is_first_look and save.is_complete):
                return snapshot
            if manifest and (not save.is_complete or now_s - started_s > 2 * POLL_S):
                break
            if now_s - started_s > 3 * PATIENCE_S:
                raise UnavailableError(f"Adapter {name!r}: {_STILL_WRITTEN}", "model")
            is_first_look = False
            await asyncio.sleep(POLL_S / 4)
        return None

    def _look(self, name: str, stamps: FileStamps) -> SaveDetector:
        if name in self._saves:
            self._saves[name].look(stamps, time.monotonic())
        else:
            newest_ns = max((stamp.changed_at_ns for stamp in stamps.values()), default=0)
            age_s = time.time() - newest_ns / 1e9
            self._saves[name] = SaveDetector(stamps, time.monotonic(), age_s, POLL_S, PATIENCE_S)
        return self._saves[name]

    async def _store(self, name: str, snapshot: _Snapshot) -> None:
        def check_unchanged() -> None:
            if self._inspect(name) != snapshot:
                raise UnavailableError(_STILL_WRITTEN)

        def copy() -> StoredVersion:
            check_unchanged()
            stored = self._names.store.put(snapshot.source)
            check_unchanged()
            return stored

        def point() -> None:
            current = self._manifest(name)
            if current and not _follows_folder(current):
                return  # registered over HTTP in the meantime
            self._names.point(
                self._owner,
                name,
                stored.version,
                source=snapshot.source.label,
                fingerprint=snapshot.fingerprint,
                # Half of a save is nothing to roll back to.
                supersedes=self._loaded.get(name) if is_second_half else None,
            )

        is_second_half = self._saves[name].is_second_half
        stored = await asyncio.get_running_loop().run_in_executor(self._copiers, copy)
        await self._names.change(point)
        self._loaded[name] = stored.version
        log_warnings(name, stored.summary)


def _follows_folder(manifest: Manifest) -> bool:
    return manifest.fingerprint.startswith(_MARK)
