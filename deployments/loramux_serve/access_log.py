"""The ingress's log lines for each HTTP request's start and end, in place of Ray Serve's.

Serve names a request by its application's route prefix, which is `/` for all of ours. It knows
more only of applications made with `serve.ingress`, which the ingress cannot use.
"""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_log = logging.getLogger("ray.serve")  # which adds the request's id


class AccessLog:
    """ASGI middleware. Paths are quoted, since they hold users' text."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        _log.addFilter(_is_not_serves_http_line)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path, status = scope.get("method"), scope["path"], "CANCELLED"
        started_at = time.monotonic()

        async def note_and_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        _log.info("%s %r", method, path)
        try:
            await self._app(scope, receive, note_and_send)
        finally:
            _log.info(
                "%s %r %s %.1fms", method, path, status, 1000 * (time.monotonic() - started_at)
            )


def _is_not_serves_http_line(record: logging.LogRecord) -> bool:
    """Its lines for calls through a handle name the method, and stay."""
    return not getattr(record, "serve_access_log", False) or str(record.msg).startswith("CALL ")
