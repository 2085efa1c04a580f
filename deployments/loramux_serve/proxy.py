"""The one piece of loramux that runs inside Ray Serve's HTTP proxy."""

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loramux.api.routes.replies import error_response
from loramux.errors import UnavailableError


def proxy_middleware() -> list[Middleware]:
    """What `RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH` should name."""
    return [Middleware(_AnswerForDeadIngress)]


class _AnswerForDeadIngress:
    """If an ingress dies before its response begins, the proxy sends nothing: a bare 500."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def note_and_send(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        await self._app(scope, receive, note_and_send)
        if scope["type"] == "http" and not has_begun:
            error = UnavailableError("The ingress died under this request; send it again")
            await error_response(error)(scope, receive, send)
