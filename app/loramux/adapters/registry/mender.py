"""Mends a damaged version from its source, where the server has one of its own.

That is so for names under `adapter_dirs` or in `adapters`. Any other waits for an upload.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from loramux.adapters.registry.name_index import NameIndex
from loramux.adapters.sources.source import Source
from loramux.adapters.store.manifest import Manifest
from loramux.concurrency.tasks import Tasks
from loramux.errors import DamagedAdapterError, LoramuxError

RETRY_S = 10.0
"""After a failure, so that each request for the adapter does not copy or download it again."""
_RECENT_S = 300.0  # nothing tells the router when someone restores a file by hand

Result = TypeVar("Result")
Mend = Callable[[DamagedAdapterError], Awaitable[bool]]
"""`Mender.mend`, as an ingress reaches it through the router."""

_log = logging.getLogger(__name__)


async def mending(mend: Mend, attempt: Callable[[], Awaitable[Result]]) -> Result:
    """Make an attempt that reads the store. If it meets damage that `mend` mends, make one more."""
    try:
        return await attempt()
    except DamagedAdapterError as damage:
        if not await mend(damage):
            raise
    return await attempt()


class Mender:
    def __init__(
        self, names: NameIndex, source_of: Callable[[Manifest], Source | None], tasks: Tasks
    ) -> None:
        self._names, self._source_of, self._tasks = names, source_of, tasks
        self._mending: dict[str, asyncio.Task[bool]] = {}
        self._unmended: dict[str, tuple[str, float]] = {}  # by version: the damage, and when

    async def mend(self, damage: DamagedAdapterError) -> bool:
        """Whether the version is sound again. Requests that fail together share one attempt."""
        version = damage.version
        if version in self._unmended and time.monotonic() - self._unmended[version][1] < RETRY_S:
            return False
        if version not in self._mending:
            task = self._mending[version] = self._tasks.spawn(self._mend(damage))
            task.add_done_callback(lambda _: self._mending.pop(version))
        return await asyncio.shield(self._mending[version])

    def recent_damage(self, version: str) -> str | None:
        """What a request has lately found wrong with the version, and could not be mended."""
        message, found_at = self._unmended.get(version, (None, 0.0))
        return message if time.monotonic() - found_at < _RECENT_S else None

    def forget(self, version: str) -> None:
        """The version has been stored again."""
        self._unmended.pop(version, None)

    async def _mend(self, damage: DamagedAdapterError) -> bool:
        if await asyncio.to_thread(self._store_again, damage.version):
            _log.warning("Mended from its source: %s", damage.message)
            self.forget(damage.version)
            return True
        _log.error("%s", damage.message)
        self._unmended[damage.version] = damage.message, time.monotonic()
        return False

    def _store_again(self, version: str) -> bool:
        for key in self._names.pointing_to(version):
            manifest = self._names.get(*key)
            try:
                if manifest and (source := self._source_of(manifest)):
                    stored = self._names.store.put(source)
                    if stored.version == version:
                        return True
                    self._names.disown(stored.version)
            except LoramuxError as error:
                _log.warning("Adapter %r cannot be mended from its source: %s", key[1], error)
        return False
