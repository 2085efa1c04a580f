"""An ingress's copy of the router's roster."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from loramux.adapters.registry.roster import Roster
from loramux.concurrency.tasks import Tasks
from loramux.config import Settings
from loramux.errors import UnavailableError

if TYPE_CHECKING:  # it imports torch, which would slow every command that reads keys by seconds
    from loramux.router.router import Router

POLL_S = 0.5
"""A revoked key works for about this long at the other ingresses."""
_PATIENCE_S = 5.0


class RosterCopy(Roster):
    """While the router is away the copy stands, which is right: nothing can be changed then."""

    def __init__(self, settings: Settings, router: "Router", tasks: Tasks) -> None:
        super().__init__(settings)
        self._router = router
        self._wanted = asyncio.Event()
        self._next_answer = asyncio.Event()
        self._polling = tasks.spawn(self._poll_forever()) if settings.tenants else None

    async def catch_up(self) -> None:
        """Return with every change that the router has made so far, or raise.

        Callers share one question, so a flood of unknown keys does not become a flood of calls.
        """
        if self._polling is None:  # a server without keys stores no tenants
            return
        self._wanted.set()
        try:
            async with asyncio.timeout(_PATIENCE_S):
                await self._next_answer.wait()
        except TimeoutError:
            raise UnavailableError("The router, which knows the keys, does not answer") from None

    async def _poll_forever(self) -> None:
        while True:
            self._wanted.clear()
            answered, self._next_answer = self._next_answer, asyncio.Event()
            await self._poll()
            answered.set()
            await asyncio.sleep(POLL_S / 50)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):
                    await self._wanted.wait()

    async def _poll(self) -> None:
        while True:
            with contextlib.suppress(UnavailableError):
                if edition := await self._router.roster_after(self.edition.id):
                    self.adopt(edition)
                return
            await asyncio.sleep(POLL_S / 2)
