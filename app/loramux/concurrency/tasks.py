"""Background tasks that outlive the request that happened to start them."""

import asyncio
import contextvars
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from loramux.errors import LoramuxError

Result = TypeVar("Result")

_log = logging.getLogger(__name__)


class Tasks:
    """Keeps tasks alive, logs their failures, and cancels them together."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        # In a fresh context: when a client disconnects, Ray Serve cancels every handle call that
        # was made in its request's context.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._running.add(task)
        task.add_done_callback(self._reap)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, LoramuxError):  # those are told to whoever waits
            _log.error("A background task failed", exc_info=error)
