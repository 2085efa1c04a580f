"""The way out: JSON, event streams and errors."""

import asyncio
import json
import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import orjson
from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from loramux.errors import LoramuxError, OverloadedError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}

ErrorLayout = Callable[[LoramuxError], dict[str, Any]]


def openai_error(error: LoramuxError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    details = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": details}


def dump_users_json(content: object) -> bytes:
    """For what may hold a user's own numbers: orjson refuses an integer beyond 64 bits."""
    return to_json(content, inf_nan_mode="null")


def json_response(content: object, status: int = 200) -> Response:
    return Response(dump_users_json(content), status, media_type="application/json")


def error_response(error: LoramuxError, layout: ErrorLayout = openai_error) -> Response:
    # A message can quote half of a surrogate pair from an adapter's files, which orjson refuses.
    content = json.dumps(layout(error), separators=(",", ":"))
    response = Response(content, error.status, media_type="application/json")
    if isinstance(error, OverloadedError):
        response.headers["retry-after"] = str(math.ceil(error.retry_after_s))
    elif error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


def event(content: object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(content)


class GeneratedResponse(Response):
    """Sends what `parts` yields, and closes it the moment that the client leaves.

    The status line waits for the first part, so whatever fails before a first token gets its
    proper status. A later error is the stream's last event.
    """

    def __init__(
        self, parts: AsyncGenerator[bytes], stream: bool, layout: ErrorLayout = openai_error
    ) -> None:
        super().__init__(media_type="text/event-stream" if stream else "application/json")
        del self.headers["content-length"]
        if stream:
            self.headers.update({"cache-control": "no-cache", "x-accel-buffering": "no"})
        self._parts, self._layout = parts, layout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        sending = asyncio.create_task(self._send(scope, receive, send))
        leaving = asyncio.create_task(disconnect())
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            leaving.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._parts) as parts:
            try:
                first = await anext(parts)
            except LoramuxError as error:
                await error_response(error, self._layout)(scope, receive, send)
                return
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            last = b""
            try:
                async for part in parts:
                    await send({"type": "http.response.body", "body": part, "more_body": True})
            except LoramuxError as error:
                last = event(self._layout(error))
            await send({"type": "http.response.body", "body": last})
