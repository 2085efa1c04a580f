"""An ingress's connection to one replica, whose end of it is `engine_host.py`.

A remote call for each token would be too slow. So new requests and aborts are sent in batches, and
a single long poll fetches the tokens of all of this ingress's requests together.
"""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from loramux.engine.messages import Output, Request
from loramux.transport.engine_host import EngineHost
from loramux.transport.messages import SILENCE_LIMIT_S

# Each call holds the GIL that the engine's loop needs for about a millisecond, and each chunk that
# a poll brings costs the ingress 0.1 ms. So the pause between calls grows with the engine's load.
# That holds a full engine near 5,000 chunks a second, and does not delay a lone request.
PAUSE_PER_REQUEST_S = 0.0002
MAX_PAUSE_S = 0.05

Connect = Callable[[str], Awaitable[EngineHost]]
"""Finds a replica's host by the replica's name."""

_log = logging.getLogger(__name__)


class ReplicaLostError(Exception):
    """The replica died or hung. Its requests can continue on another."""

    def __init__(self, replica: str, had_request: bool) -> None:
        super().__init__(replica)
        self.had_request = had_request


class _Stream(NamedTuple):
    receive: Callable[[Output], bool]
    ended: asyncio.Future[None]


class EngineClient:
    """Works for as long as `run` does, which is until any call to the replica fails."""

    def __init__(self, replica: str, connect: Connect) -> None:
        self._replica = replica
        self._connect = connect
        self._id = uuid.uuid4().hex
        self._streams: dict[str, _Stream] = {}
        self._unsent: dict[str, Request] = {}
        self._aborts: list[str] = []
        self._has_unsent = asyncio.Event()
        self._pause_s = 0.0

    async def generate(self, request: Request, receive: Callable[[Output], bool]) -> None:
        """Pass each output to `receive`, until it returns True or raises.

        Raises `ReplicaLostError`. A request that is left unfinished, for any reason, is aborted.
        """
        ended = asyncio.get_running_loop().create_future()
        self._streams[request.id] = _Stream(receive, ended)
        self._unsent[request.id] = request
        self._has_unsent.set()
        try:
            await ended
        finally:
            if self._streams.pop(request.id, None) and not self._unsent.pop(request.id, None):
                self._aborts.append(request.id)
                self._has_unsent.set()

    async def run(self) -> None:
        try:
            async with asyncio.timeout(2 * SILENCE_LIMIT_S):
                host = await self._connect(self._replica)
                await host.open(self._id)
            async with asyncio.TaskGroup() as group:
                group.create_task(self._send(host))
                group.create_task(self._poll(host))
        except* Exception as errors:
            if self._streams:
                _log.warning("Lost replica %s: %r", self._replica, errors.exceptions[0])
        finally:
            for request_id, stream in self._streams.items():
                if not stream.ended.done():
                    was_sent = request_id not in self._unsent
                    stream.ended.set_exception(ReplicaLostError(self._replica, was_sent))

    async def _send(self, host: EngineHost) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            requests, aborts = list(self._unsent.values()), self._aborts
            self._unsent, self._aborts = {}, []
            await host.send(self._id, requests, aborts)
            await asyncio.sleep(self._pause_s / 2)

    async def _poll(self, host: EngineHost) -> None:
        loop, cursor = asyncio.get_running_loop(), 0
        while True:
            async with asyncio.timeout(2 * SILENCE_LIMIT_S):
                delivery = await host.poll(self._id, cursor)
            cursor += len(delivery.rows)
            self._pause_s = min(MAX_PAUSE_S, delivery.num_requests * PAUSE_PER_REQUEST_S)
            resume_at = loop.time() + self._pause_s
            for row in delivery.rows:
                self._hand_over(Output._make(row))
            await asyncio.sleep(resume_at - loop.time())

    def _hand_over(self, output: Output) -> None:
        stream = self._streams.get(output.request_id)
        if stream is None or stream.ended.done():
            return
        if output.finish_reason or output.error:
            del self._streams[output.request_id]  # nothing is left to abort
        try:
            if stream.receive(output):
                stream.ended.set_result(None)
        except Exception as error:
            stream.ended.set_exception(error)
