"""Lets other processes use an engine, from inside shard 0. Its callers are `EngineClient`s.

The engine steps on a thread of its own, and takes commands from an inbox between steps. Each output
goes to the outbox of the ingress that sent the request, and stays there until that ingress's next
poll acknowledges it. The requests of an ingress that stops polling are aborted.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from loramux.adapters.ref import AdapterRef
from loramux.engine.messages import EngineStatus, Output, Request
from loramux.errors import LoramuxError, OverloadedError, UnavailableError
from loramux.standby import Standby
from loramux.transport.messages import LONG_POLL_S, SILENCE_LIMIT_S, Directive, Report
from loramux.transport.profiler import Recording, Trace

if TYPE_CHECKING:
    from loramux.engine.engine import Engine

STATUS_INTERVAL_S = 0.1
_STANDBY_POLL_S = 0.005

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Delivery:
    """Every output since the cursor that a poll gave."""

    rows: list[tuple[Any, ...]]
    """`Output`s as plain tuples, which pickle several times faster under the engine's GIL."""
    num_requests: int
    """How busy the engine is, from all ingresses."""


@dataclass
class _Outbox:
    heard_at: float
    rows: list[tuple[Any, ...]] = field(default_factory=list)
    cursor: int = 0
    """How many rows came before `rows`: those were acknowledged."""
    filled: asyncio.Event = field(default_factory=asyncio.Event)


class EngineHost:
    """The engine's thread takes commands from an inbox; all else runs on the event loop."""

    def __init__(self, step_timeout_s: float, silence_limit_s: float = SILENCE_LIMIT_S) -> None:
        self._step_timeout_s = step_timeout_s
        self._silence_limit_s = silence_limit_s
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._outboxes: dict[str, _Outbox] = {}
        self._owners: dict[str, _Outbox] = {}  # by request id
        self._pinned: tuple[frozenset[AdapterRef], AdapterRef | None] = frozenset(), None
        self._standby, self._standby_reached = Standby(), Future[None]()
        self._failure: str | None = None
        self._profiling: asyncio.Task[Trace] | None = None
        self._recording: Recording | None = None  # only the engine's thread touches this

    async def start(self, start_engine: Callable[[], Engine]) -> None:
        """Return once the engine is ready, or raise what stopped it."""
        self._loop = asyncio.get_running_loop()
        started: asyncio.Future[None] = self._loop.create_future()
        self._thread = threading.Thread(
            target=self._run, args=(start_engine, started), name="engine", daemon=True
        )
        self._thread.start()
        await started

    async def stop(self) -> None:
        self._fail("it was stopped")
        self._inbox.put(None)
        await asyncio.to_thread(self._thread.join)

    async def open(self, client: str) -> None:
        self._check()
        self._outboxes[client] = _Outbox(time.monotonic())

    async def send(self, client: str, requests: list[Request], aborts: list[str]) -> None:
        outbox = self._outbox(client)
        for request in requests:
            self._owners[request.id] = outbox
            self._inbox.put(partial(self._add, request))
        for request_id in aborts:
            self._abort(request_id)

    async def poll(self, client: str, cursor: int) -> Delivery:
        """Drop the first `cursor` outputs, which the client has, and wait for any others."""
        outbox = self._outbox(client)
        del outbox.rows[: cursor - outbox.cursor]
        outbox.cursor = cursor
        if not outbox.rows:
            outbox.filled.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LONG_POLL_S):
                    await outbox.filled.wait()
            self._check()
        return Delivery(outbox.rows.copy(), len(self._owners))

    async def report(self, directive: Directive | None) -> Report:
        """Act on the router's last answer and describe the engine. Raises if it is dead or hung."""
        self._check()
        self._drop_silent_clients()
        if directive:
            if (pinned := (directive.pinned, directive.default_heads)) != self._pinned:
                self._pinned = pinned
                self._inbox.put(partial(self._engine.set_pinned, *pinned))
            if directive.standby.serial > self._standby.serial:
                self._order_standby(directive.standby)
            for version in directive.obsolete:
                self._inbox.put(partial(self._engine.forget, version))
        num_unread = sum(len(outbox.rows) for outbox in self._outboxes.values())
        step_s = time.monotonic() - self._looped_at
        num_undelivered = len(self._owners) + num_unread
        return Report(self._engine.limits, self._status, num_undelivered, step_s, self._standby)

    async def stand_by(self, wanted: Standby) -> None:
        """Return once the engine is in that state, or a later one; with `wait`, once it is idle."""
        if wanted.serial > self._standby.serial:
            self._order_standby(wanted)
        while not self._standby_reached.done() or (
            self._standby.pause == "wait" and self._engine.has_work
        ):
            self._check()
            await asyncio.sleep(_STANDBY_POLL_S)
        self._standby_reached.result()

    async def clear_prefixes(self) -> None:
        """It happens before any request that is sent afterwards."""
        self._check()
        self._inbox.put(self._engine.clear_prefixes)

    async def profile(self, max_steps: int, max_seconds: float) -> Trace:
        """Record the engine's next steps while it goes on serving."""
        self._check()
        if self._profiling and not self._profiling.done():
            raise OverloadedError("This replica is already recording a profile")
        recording = Recording(self._engine.limits.device.startswith("cuda"), max_steps, max_seconds)
        self._profiling = asyncio.create_task(self._record(recording))
        return await asyncio.shield(self._profiling)  # torch takes one at a time, so let it end

    async def _record(self, recording: Recording) -> Trace:
        self._inbox.put(partial(self._start_recording, recording))
        while not recording.stopped.done():
            await asyncio.sleep(STATUS_INTERVAL_S)
            self._check()
        return await asyncio.to_thread(recording.export)

    def _order_standby(self, wanted: Standby) -> None:
        self._standby, self._standby_reached = wanted, Future()
        self._inbox.put(partial(self._stand_by, wanted, self._standby_reached))

    def _outbox(self, client: str) -> _Outbox:
        self._check()
        if client not in self._outboxes:
            raise UnavailableError("The engine dropped this ingress, which had fallen silent")
        outbox = self._outboxes[client]
        outbox.heard_at = time.monotonic()
        return outbox

    def _abort(self, request_id: str) -> None:
        if self._owners.pop(request_id, None):
            self._inbox.put(partial(self._engine.abort, request_id))

    def _drop_silent_clients(self) -> None:
        for client, outbox in list(self._outboxes.items()):
            if time.monotonic() - outbox.heard_at > self._silence_limit_s:
                del self._outboxes[client]
                for request_id, owner in list(self._owners.items()):
                    if owner is outbox:
                        self._abort(request_id)

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            outbox = self._owners.get(output.request_id)
            if outbox is None:  # aborted while this step ran
                continue
            outbox.rows.append(output[:])
            if output.is_last:
                del self._owners[output.request_id]
        for outbox in self._outboxes.values():
            if outbox.rows:
                outbox.filled.set()

    def _check(self) -> None:
        if time.monotonic() - self._looped_at > self._step_timeout_s:
            self._fail(f"a step has taken more than {self._step_timeout_s:g} s")
        if self._failure:
            raise UnavailableError(f"The engine is down: {self._failure}")

    def _fail(self, cause: str) -> None:
        self._failure = self._failure or cause
        for outbox in self._outboxes.values():
            outbox.filled.set()

    # The rest runs on the engine's thread.

    def _run(self, start_engine: Callable[[], Engine], started: asyncio.Future[None]) -> None:
        tell_loop = self._loop.call_soon_threadsafe
        try:
            self._engine = start_engine()
            self._status: EngineStatus = self._engine.status()
        except Exception as error:
            tell_loop(started.set_exception, error)
            return
        self._looped_at = status_at = time.monotonic()
        tell_loop(started.set_result, None)
        try:
            while self._obey_inbox():
                if outputs := self._step():
                    tell_loop(self._deliver, outputs)
                self._looped_at = time.monotonic()
                if self._looped_at - status_at >= STATUS_INTERVAL_S:
                    self._status, status_at = self._engine.status(), self._looped_at
            if self._recording:
                self._recording.stop()
            self._engine.close()
        except BaseException as error:
            _log.exception("The engine failed")
            tell_loop(self._fail, f"{type(error).__name__}: {error}")

    def _obey_inbox(self) -> bool:
        """Run the commands that have come, waiting for one if idle. False means stop."""
        with contextlib.suppress(queue.Empty):
            command = self._inbox.get(not self._engine.has_work, STATUS_INTERVAL_S)
            while command is not None:
                command()
                command = self._inbox.get_nowait()
            return False
        return True

    def _step(self) -> list[Output]:
        if self._recording is None:
            return self._engine.step() if self._engine.has_work else []
        outputs = self._recording.step(self._engine.step) if self._engine.has_work else []
        self._recording.stop_if_over()
        if self._recording.stopped.done():
            self._recording = None
        return outputs

    def _start_recording(self, recording: Recording) -> None:
        self._recording = recording
        recording.start()

    def _stand_by(self, wanted: Standby, reached: Future[None]) -> None:
        outputs = self._engine.settle()
        try:
            outputs += self._engine.stand_by(wanted)
            reached.set_result(None)
        except UnavailableError as error:
            reached.set_exception(error)
        self._loop.call_soon_threadsafe(self._deliver, outputs)

    def _add(self, request: Request) -> None:
        try:
            self._engine.add(request)
        except LoramuxError as error:
            self._loop.call_soon_threadsafe(self._deliver, [Output(request.id, error=error)])
