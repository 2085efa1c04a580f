"""The one piece of loramux that runs inside Ray Serve's HTTP proxy."""

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loramux.api.replies import error_response
from loramux.errors import LoramuxError, RequestError, UnavailableError


def proxy_middleware() -> list[Middleware]:
    """What `RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH` should name."""
    return [Middleware(_ExplainBareFailures)]


class _ExplainBareFailures:
    """Answers where the proxy would give a bare 500.

    It sends nothing if an ingress dies before its response begins, and it raises if one of the
    headers that it reads is not UTF-8.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def note_and_send(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        error: LoramuxError
        try:
            await self._app(scope, receive, note_and_send)
        except UnicodeDecodeError as cause:
            names = [name for name, value in scope.get("headers", []) if value == cause.object]
            if has_begun or not names or scope["type"] != "http":
                raise
            error = RequestError(f"The header {names[0].decode('latin-1')} is not UTF-8")
        else:
            if has_begun or scope["type"] != "http":
                return
            error = UnavailableError("The ingress died under this request; send it again")
        await error_response(error)(scope, receive, send)
