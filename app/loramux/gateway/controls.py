"""Pause, sleep and clear the caches of every replica.

The router keeps the state, for replicas that start later. Those that run now are told directly, so
that a call returns as soon as it has taken effect.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from loramux.errors import UnavailableError
from loramux.router.router import Router
from loramux.standby import PauseMode, parts_at_level, parts_with_tags
from loramux.transport.engine_client import Connect
from loramux.transport.engine_host import EngineHost


class Controls:
    def __init__(self, router: Router, connect: Connect) -> None:
        self._router, self._connect = router, connect

    async def pause(self, mode: PauseMode) -> None:
        await self._change(pause=mode)

    async def resume(self) -> None:
        await self._change(pause=None)

    async def sleep(self, level: int) -> None:
        before = (await self._router.standby()).given_back
        await self._change(given_back=before | parts_at_level(level))

    async def wake_up(self, tags: Iterable[str] | None) -> None:
        """If one replica cannot, all go back to sleep."""
        before = (await self._router.standby()).given_back
        try:
            await self._change(given_back=before - parts_with_tags(tags))
        except UnavailableError:
            await self._change(given_back=before)
            raise

    async def clear_prefixes(self) -> None:
        await self._on_every_replica(lambda host: host.clear_prefixes())

    async def _change(self, **changes: Any) -> None:
        wanted = await self._router.change_standby(changes)
        await self._on_every_replica(lambda host: host.stand_by(wanted))

    async def _on_every_replica(self, call: Callable[[EngineHost], Awaitable[None]]) -> None:
        hosts = await asyncio.gather(*map(self._connect, await self._router.list_replicas()))
        await asyncio.gather(*map(call, hosts))
