"""A whole server in this process, with no Ray and no port, so a batch has every route exactly."""

import asyncio
import contextlib
import os
import tempfile
import threading
from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import Any, Self, TypeVar

import httpx

from loramux.adapters.registry.name_index import NameIndex
from loramux.api.app import create_app
from loramux.batch import BATCH_SETTINGS
from loramux.batch.lines import Line, RawReply, number_lines
from loramux.batch.sender import Send, answer_all
from loramux.concurrency.tasks import Tasks
from loramux.config import DEFAULT_MODEL, Settings
from loramux.engine.engine import Engine
from loramux.engine.local import LocalEngine
from loramux.errors import SettingsError, UnavailableError
from loramux.gateway.gateway import Gateway
from loramux.gateway.state import open_store
from loramux.models.description import ModelDescription
from loramux.router.router import Router
from loramux.text.tokenizer import Tokenizer
from loramux.transport.engine_host import EngineHost
from loramux.transport.reporter import Reporter

_Result = TypeVar("_Result")


@contextlib.asynccontextmanager
async def serve_locally(settings: Settings) -> AsyncIterator[Send]:
    """Its store is temporary, and it has no tenants."""
    async with contextlib.AsyncExitStack() as stack:
        state_dir = stack.enter_context(tempfile.TemporaryDirectory(prefix="loramux-"))
        changes = {"state_dir": state_dir, "tenants": {}, "keep_request_log_days": 0}
        settings = settings.model_copy(update=changes)
        description = ModelDescription.load(settings.model, settings.revision)
        store = open_store(settings, description, durable=False)
        router = Router(settings, NameIndex(store))
        stack.push_async_callback(router.stop)
        await router.start()  # which checks the adapters before the model takes minutes to load

        def start_engine() -> Engine:
            local = LocalEngine(settings)
            engines.callback(local.reap)
            return local.engine

        async def connect(_: str) -> Any:
            return host

        engines = stack.enter_context(contextlib.ExitStack())
        host, tasks = EngineHost(settings.step_timeout_s), Tasks()
        await host.start(start_engine)
        stack.push_async_callback(host.stop)
        stack.callback(tasks.cancel)
        await router.report("local", await host.report(None), False)
        reporting = tasks.spawn(Reporter("local", host, router).run())

        tokenizer, max_positions = Tokenizer.load(description), description.spec.max_positions
        gateway = Gateway(settings, tokenizer, max_positions, store, router, connect)
        stack.push_async_callback(gateway.close)
        transport = httpx.ASGITransport(create_app(gateway), raise_app_exceptions=False)

        async def send(method: str, path: str, body: bytes | None) -> RawReply:
            request = httpx.Request(method, f"http://localhost{path}", content=body)
            asking = asyncio.create_task(transport.handle_async_request(request))
            try:  # nothing replaces this engine, so its end must not leave requests waiting
                await asyncio.wait([asking, reporting], return_when=asyncio.FIRST_COMPLETED)
                if not asking.done():
                    raise UnavailableError(str(reporting.exception()))
            finally:
                asking.cancel()
            return RawReply(asking.result().status_code, await asking.result().aread())

        yield send


class BatchLLM:
    """Answers lines of a batch file in this process. `settings` are those of `loramux batch`."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        parsed = Settings.parse({"model": os.fspath(model), **settings})
        if others := settings.keys() - set(BATCH_SETTINGS):
            raise SettingsError(f"{min(others)} is a server's setting: a batch has no use for it")
        self._concurrency = 2 * parsed.max_sequences
        self._stack, self._loop = contextlib.AsyncExitStack(), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="batch", daemon=True)
        self._thread.start()
        try:
            self._send = self._run(self._stack.enter_async_context(serve_locally(parsed)))
        except BaseException:
            self.close()
            raise

    def answer(self, lines: Iterable[str]) -> list[str]:
        """A line of output for each line that is not blank, in the same order."""
        if not self._thread.is_alive():
            raise UnavailableError("This BatchLLM has been closed")
        answers: dict[int, bytes] = {}

        def write(number: int, answer: bytes, _: bool) -> None:
            answers[number] = answer

        parsed = (Line.parse(*each) for each in number_lines(lines))
        self._run(answer_all(self._send, parsed, self._concurrency, write))
        return [answers[number].decode().removesuffix("\n") for number in sorted(answers)]

    def close(self) -> None:
        if self._thread.is_alive():
            self._run(self._stack.aclose())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        running = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return running.result()
        finally:
            running.cancel()  # after Ctrl-C
