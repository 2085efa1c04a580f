"""What the server has and how it is doing: models, health, status and metrics."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from loramux.api.caller import Call
from loramux.api.replies import json_response
from loramux.errors import UnavailableError

HEALTH_TIMEOUT_S = 5.0

routes = APIRouter()


@routes.get("/v1/models")
async def list_models(call: Call) -> Response:
    base = call.gateway.settings.base_name
    names = await call.gateway.router.list_names(call.tenant)
    return json_response({"object": "list", "data": [_card(name, base) for name in [base, *names]]})


@routes.get("/v1/models/{model:path}")
async def show_model(call: Call, model: str) -> Response:
    base = call.gateway.settings.base_name
    if model != base:
        await call.gateway.router.resolve(call.tenant, model)
    return json_response(_card(model, base))


@routes.get("/health")
async def check_health(request: Request) -> dict[str, str]:
    """200 only when a request would be served. It needs no key."""
    try:
        async with asyncio.timeout(HEALTH_TIMEOUT_S):
            await request.app.state.gateway.router.check_serving()
    except TimeoutError:
        raise UnavailableError("The router does not answer") from None
    return {"status": "ok"}


@routes.get("/v1/status")
async def show_status(call: Call) -> Response:
    call.require_admin()
    return json_response(await call.gateway.router.status())


@routes.get("/metrics")
async def show_metrics(call: Call) -> Response:
    call.require_admin()
    return Response(await call.gateway.router.metrics(), media_type="text/plain; version=0.0.4")


def _card(name: str, base: str) -> dict[str, Any]:
    parent = None if name == base else base
    return {"id": name, "object": "model", "created": 0, "owned_by": "loramux", "parent": parent}
