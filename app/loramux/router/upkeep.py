"""Keeps the store's records small: folds the usage journal into days, and deletes old logs."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

from loramux.adapters.store.store import AdapterStore
from loramux.config import Settings
from loramux.errors import UnavailableError

INTERVAL_S = 30.0

_log = logging.getLogger(__name__)


class Upkeep:
    """Only the router runs it, since two that folded at once could lose an entry."""

    def __init__(self, settings: Settings, store: AdapterStore) -> None:
        self._keep_days, self._store = settings.keep_request_log_days, store
        self._thread = ThreadPoolExecutor(1, "upkeep")

    async def run_forever(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_S)
            await asyncio.get_running_loop().run_in_executor(self._thread, self.run_once)

    def run_once(self) -> None:
        try:
            if self._keep_days:
                self._store.request_log.delete_older(self._keep_days)
            self._store.usage.fold()
        except UnavailableError as error:
            _log.warning("Usage and logs could not be tidied: %s", error)

    async def close(self) -> None:
        """Wait for the pass under way, which must end before the store is given up."""
        await asyncio.to_thread(self._thread.shutdown)
