"""Carries a replica's reports to the router, and the router's directives back."""

import asyncio
import contextlib

from loramux.errors import UnavailableError
from loramux.transport.engine_host import EngineHost
from loramux.transport.messages import LONG_POLL_S, SILENCE_LIMIT_S, Directive, RouterCalls

REPORT_INTERVAL_S = 0.25
IDLE_SLOWDOWN = 4


class Reporter:
    """Runs in the replica's own process, not shard 0's, so that it notices if shard 0 freezes."""

    def __init__(self, replica: str, host: EngineHost, router: RouterCalls) -> None:
        self._replica = replica
        self._host = host
        self._router = router
        self._draining = False
        self.fleet_demand = 0

    def drain(self) -> None:
        """Take no more requests, and make `run` return once the last token has been fetched."""
        self._draining = True

    async def sign_off(self) -> None:
        """Spare the router its wait for a report that will not come."""
        with contextlib.suppress(UnavailableError, TimeoutError):
            async with asyncio.timeout(LONG_POLL_S):
                await self._router.retire(self._replica)

    async def run(self, interval_s: float = REPORT_INTERVAL_S) -> None:
        """Raises if the engine is dead, hung or silent."""
        directive: Directive | None = None
        while True:
            async with asyncio.timeout(2 * SILENCE_LIMIT_S):
                report = await self._host.report(directive)
            directive, draining = None, self._draining
            # A replica outlives its router, and carries on with the requests that it has.
            with contextlib.suppress(UnavailableError, TimeoutError):
                async with asyncio.timeout(LONG_POLL_S):
                    directive = await self._router.report(self._replica, report, draining)
                self.fleet_demand = directive.fleet_demand
            if (
                draining
                and not report.num_undelivered
                and not (directive and directive.num_granted)
            ):
                return
            is_idle = not (draining or report.num_undelivered or self.fleet_demand)
            await asyncio.sleep(interval_s * (IDLE_SLOWDOWN if is_idle else 1))
