"""Turns each request that ends into usage, a log line and spans, and stores them once a second.

An ingress writes to the store itself, from a thread, so neither a slow disk nor a lost router costs
a request any time, and killing the router loses nothing.
"""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from loramux.adapters.limits import MAX_NAME_LENGTH
from loramux.adapters.store.line_log import format_time
from loramux.adapters.store.store import AdapterStore
from loramux.adapters.store.usage_files import EntryName, Table, add_counts
from loramux.config import Settings
from loramux.errors import UnavailableError
from loramux.gateway.record import CANCELLED, OK, RequestRecord
from loramux.gateway.spans import Spans

FLUSH_S = 1.0
"""With the time that a write takes, this is how much a killed ingress loses."""

_log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, settings: Settings, store: AdapterStore) -> None:
        self._base_name, self._files = settings.base_name, store.usage
        self._lines = store.request_log if settings.keep_request_log_days else None
        self._spans = Spans(settings.otlp_endpoint) if settings.otlp_endpoint else None
        self._thread = ThreadPoolExecutor(1, "records")
        self._writer, self._numbers = secrets.token_hex(6), itertools.count()
        self._counted: dict[str, Table] = {}  # by day
        self._unwritten: deque[tuple[EntryName, Table]] = deque()
        self._is_failing = False

    @contextlib.contextmanager
    def recording(self, record: RequestRecord) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._finish(record, record.judge(error))
            raise
        else:
            self._finish(record, record.judge(None))
        finally:
            record.let_go()

    async def flush_forever(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_S)
            await self.flush()

    async def flush(self) -> None:
        """Store all that has been counted. What cannot be stored waits for the next call."""
        if self._is_failing:
            await self._write_in_thread()
        if not self._is_failing:  # or else counts go on adding up, which takes no more memory
            self._make_entries()
            await self._write_in_thread()

    async def close(self) -> None:
        self._make_entries()
        await self._write_in_thread()
        if self._unwritten:
            _log.error("This usage could not be stored: %r", list(self._unwritten))
        if self._spans:
            await asyncio.to_thread(self._spans.close)

    def _finish(self, record: RequestRecord, outcome: str) -> None:
        now, ended = time.monotonic(), format_time(time.time())
        lease, tokens, attempts = record.lease, record.count_tokens(), record.find_slowest(now)
        adapter = (lease.side or lease.name or self._base_name) if lease else None
        # A request that fails has no `usage` in its reply, and so none here.
        if adapter and tokens.prompt and outcome in (OK, CANCELLED):
            day = self._counted.setdefault(ended[:10], {})
            add_counts(day, record.actor.tenant, {adapter: (1, *tokens)})
        timings = record.measure(attempts, now)._asdict()
        line = {
            "time": ended,
            "id": record.id[:MAX_NAME_LENGTH],
            "tenant": record.actor.tenant,
            "key_id": record.actor.key_id,
            "model": str(record.model or self._base_name)[: 2 * MAX_NAME_LENGTH],
            "adapter": adapter,
            "version": lease.adapter.version if lease and lease.adapter else None,
            "replica": attempts[-1].replica if attempts else None,
            "failovers": max(0, len(attempts) - 1),
            "outcome": outcome,
            "prompt_tokens": tokens.prompt,
            "cached_tokens": tokens.cached,
            "completion_tokens": tokens.completion,
            **{name: seconds and round(seconds, 4) for name, seconds in timings.items()},
        }
        if self._lines:
            self._lines.add(line)
        if self._spans:
            self._spans.add(record, attempts, line, now)

    def _make_entries(self) -> None:
        counted, self._counted = self._counted, {}
        for day, usage in counted.items():
            self._unwritten.append((EntryName(day, self._writer, next(self._numbers)), usage))

    async def _write_in_thread(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._write)

    def _write(self) -> None:
        try:
            while self._unwritten:
                self._files.write(*self._unwritten[0])
                self._unwritten.popleft()
            self._is_failing = False
        except UnavailableError as error:
            if not self._is_failing:
                _log.warning("Usage waits in memory: %s", error)
            self._is_failing = True
        if self._lines:
            self._lines.flush()
