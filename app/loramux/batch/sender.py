"""Sends a batch's requests. A line's own fault is written down; the server's stops the run."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any

import aiohttp

from loramux.batch.lines import Line, RawReply
from loramux.errors import AuthenticationError, DeadlineError, UnavailableError
from loramux.transport.messages import MAX_OUTAGE_S

MAX_TRIES = 3
"""For a line that fails while the server is healthy."""
RETRY_S = 1.0
NO_ANSWER = 0
"""The status of a request whose connection failed."""

Send = Callable[[str, str, bytes | None], Awaitable[RawReply]]
"""Takes a method, a path and a body."""


@contextlib.asynccontextmanager
async def connect(url: str, headers: Mapping[str, str]) -> AsyncIterator[Send]:
    async def send(method: str, path: str, body: bytes | None) -> RawReply:
        try:
            async with session.request(method, url + path, data=body, allow_redirects=False) as got:
                wait = got.headers.get("retry-after", "")
                request_id = got.headers.get("x-request-id", "").encode(errors="replace").decode()
                wait_s = float(wait) if wait.isdecimal() else RETRY_S
                return RawReply(got.status, await got.read(), request_id, wait_s)
        except (aiohttp.ClientError, TimeoutError) as error:
            return RawReply(NO_ANSWER, f"The server at {url} did not answer: {error}".encode())

    async with aiohttp.ClientSession(
        headers={**headers, "content-type": "application/json"},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=10),
    ) as session:
        yield send


async def answer_all(
    send: Send, lines: Iterator[Line], concurrency: int, write: Callable[[int, bytes, bool], None]
) -> None:
    """Call `write` with each line's number, its answer and whether it failed, as they end."""

    async def work() -> None:
        for line in lines:
            if line.fault:
                write(line.number, line.write_fault(), True)
                await asyncio.sleep(0)  # or a file of bad lines could not be interrupted
            else:
                reply = await _ask(send, line)
                write(line.number, line.write_reply(reply), reply.status != 200)

    await _wait_for_health(send, patience_s=0)
    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(concurrency):
                workers.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def _ask(send: Send, line: Line) -> RawReply:
    tries = itertools.count(1)
    while True:
        reply = await send("POST", line.url, line.body)
        # A 403 may be for a source that the line names. Then the same key is welcome elsewhere.
        if reply.status == 401 or (reply.status == 403 and not await _summarize(send)):
            raise AuthenticationError(reply.explain()["message"])
        if reply.status == 429 or (
            reply.status == 503 and (await _summarize(send)).get("sleeping")
        ):
            await asyncio.sleep(reply.retry_after_s)
        elif NO_ANSWER < reply.status < 500 or reply.explain()["code"] == DeadlineError.code:
            return reply
        elif await _wait_for_health(send, MAX_OUTAGE_S) or next(tries) < MAX_TRIES:
            await asyncio.sleep(RETRY_S)
        else:
            return reply


async def _summarize(send: Send) -> dict[str, Any]:
    """The server's state, or nothing if it does not tell this caller."""
    reply = await send("GET", "/v1/status/summary", None)
    return reply.body if reply.status == 200 and isinstance(reply.body, dict) else {}


async def _wait_for_health(send: Send, patience_s: float) -> bool:
    """Whether there was an outage to wait for. Raises if it outlasts `patience_s`."""
    give_up_at, was_down = time.monotonic() + patience_s, False
    while (reply := await send("GET", "/health", None)).status != 200:
        if time.monotonic() >= give_up_at:
            raise UnavailableError(reply.explain()["message"])
        was_down = True
        await asyncio.sleep(RETRY_S)
    return was_down
