"""What the server has and how it is doing: models, health, status and metrics."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response

from loramux.api.caller import Call, Caller, identify
from loramux.api.replies import json_response
from loramux.errors import UnavailableError
from loramux.router.metrics import keep_gateway_metrics

HEALTH_TIMEOUT_S = 5.0

_Answer = TypeVar("_Answer")

routes = APIRouter()


@routes.get("/v1/models")
async def list_models(call: Call) -> Response:
    return json_response({"object": "list", "data": await _list_cards(call)})


@routes.get("/v1/models/{model:path}")
async def show_model(call: Call, model: str) -> Response:
    (card,) = await _list_cards(call, only=model)
    return json_response(card)


@routes.get("/health")
async def check_health(request: Request) -> dict[str, str]:
    """200 only when a request would be served. It needs no key."""
    await _promptly(request.app.state.gateway.router.check_serving())
    return {"status": "ok"}


@routes.get("/v1/status")
async def show_status(call: Call) -> Response:
    call.require_admin()
    return json_response(await _promptly(call.gateway.router.status()))


@routes.get("/v1/status/summary")
async def show_summary(call: Call) -> dict[str, Any]:
    """The part of the status that any key may see, and whether this key may see the rest."""
    status = await _promptly(call.gateway.router.status())
    stalls = [each["stalled_s"] for each in status["replicas"] if each["state"] == "serving"]
    return {
        **{name: status[name] for name in ("model", "serving", "paused", "sleeping")},
        "stalled_s": min(stalls, default=0.0),
        "admin": call.is_admin,
    }


@routes.get("/metrics")
async def show_metrics(request: Request) -> Response:
    """For admins. With `allow_open_metrics`, a caller without a key gets the `vllm:` ones."""
    gateway = request.app.state.gateway
    is_open = gateway.settings.allow_open_metrics and gateway.settings.tenants
    if is_open and "authorization" not in request.headers:
        content = keep_gateway_metrics(await gateway.router.metrics())
    else:
        (await identify(request)).require_admin()
        content = await gateway.router.metrics()
    return Response(content, media_type="text/plain; version=0.0.4")


async def _promptly(answer: Awaitable[_Answer]) -> _Answer:
    """Calls to the router otherwise wait minutes for its replacement."""
    try:
        async with asyncio.timeout(HEALTH_TIMEOUT_S):
            return await answer
    except TimeoutError:
        raise UnavailableError("The router does not answer") from None


async def _list_cards(call: Caller, only: str | None = None) -> list[dict[str, Any]]:
    base = call.gateway.settings.base_name
    cards, max_model_len = await call.gateway.router.list_models(call.tenant, only)
    return [
        {
            "id": card.name,
            "object": "model",
            "created": int(card.created_at),
            "owned_by": "loramux",
            "root": card.root,
            "parent": None if card.name == base else base,
            "max_model_len": max_model_len or call.gateway.max_model_len,
        }
        for card in cards
    ]
