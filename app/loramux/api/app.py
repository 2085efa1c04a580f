"""The HTTP application: every route, the status page's files, and one form for errors."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from loramux.api import lorax, pooling, token_ids, tokenize
from loramux.api.anthropic import messages
from loramux.api.keys import Keys
from loramux.api.openai import chat, completions, responses
from loramux.api.rate_limits import RateLimitHeaders
from loramux.api.replies import ErrorLayout, error_response, openai_error
from loramux.api.routes import (
    adapters,
    exports,
    overview,
    profile,
    standby,
    tenants,
    trainers,
    usage,
    vllm_sglang,
)
from loramux.errors import LoramuxError, RequestError
from loramux.gateway.gateway import Gateway

STATIC_FOLDER = Path(__file__).parent / "static"

_INFERENCE = (completions, chat, responses, messages, pooling, token_ids, tokenize, lorax)
_MANAGEMENT = (adapters, exports, overview, profile, standby, tenants, trainers, usage, vllm_sglang)
_LORAX_PATHS = ("/", "/generate", "/generate_stream")


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Move the definitions inside each `takes(...)` to where its references point."""
        document = super().openapi()
        schemas = document.setdefault("components", {}).setdefault("schemas", {})
        for path in document["paths"].values():
            for body in filter(None, (each.get("requestBody") for each in path.values())):
                schemas.update(body["content"]["application/json"]["schema"].pop("$defs", {}))
        return document


class _PageFiles(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers["cache-control"] = "no-cache"  # or an upgrade mixes old and new scripts
        return response


def create_app(gateway: Gateway) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts, so only the schema is served.
    app = _App(title="loramux", version="1", docs_url=None, redoc_url=None)
    app.state.gateway, app.state.keys = gateway, Keys(gateway.settings, gateway.roster)
    gateway.tasks.spawn(app.state.keys.watch_files())
    for module in (*_INFERENCE, *_MANAGEMENT):
        app.include_router(module.routes)
    if gateway.settings.tenants:
        app.add_middleware(RateLimitHeaders)
    app.add_route("/", _show_page, include_in_schema=False)
    app.mount("/static", _PageFiles(directory=STATIC_FOLDER))
    for kind in (LoramuxError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)
    return app


async def _show_page(_: Request) -> Response:
    policy = "default-src 'self'; frame-ancestors 'none'"
    headers = {"content-security-policy": policy, "cache-control": "no-cache"}
    return FileResponse(STATIC_FOLDER / "index.html", headers=headers)


async def _explain(request: Request, cause: Exception) -> Response:
    match cause:
        case LoramuxError():
            error = cause
        case HTTPException():
            error = RequestError(f"{request.method} {request.scope['path']}: {cause.detail}")
            error.status = cause.status_code
        case RequestValidationError():
            first = cause.errors()[0]
            error = RequestError(f"{first['loc'][-1]}: {first['msg']}", str(first["loc"][-1]))
        case ClientDisconnect():
            error = RequestError("The client left before the body ended")
        case _:  # Starlette raises it again afterwards, so that it is logged
            error = LoramuxError("The server failed; its log has the cause under this request's id")
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    response = error_response(error, _error_layout(path))
    if isinstance(cause, HTTPException):
        response.headers.update(cause.headers or {})
    return response


def _error_layout(path: str) -> ErrorLayout:
    if path.startswith("/v1/messages"):
        return messages.anthropic_error
    return lorax.lorax_error if path in _LORAX_PATHS else openai_error
