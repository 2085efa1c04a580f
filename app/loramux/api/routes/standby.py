"""vLLM's routes for trainers that pause the engines, or share their GPUs."""

from typing import Annotated

from fastapi import APIRouter, Query

from loramux.api.body import Body, Items
from loramux.api.caller import Call, takes
from loramux.api.routes.strict import FOR_ADMINS, no_body, only_query
from loramux.standby import PauseMode


class SleepBody(Body):
    """vLLM's clients put options in the query, and SkyRL's here."""

    level: int | None = None


class WakeBody(Body):
    tags: Items[str] = []


class ResetBody(Body):
    """These change nothing, since a running request's KV belongs to its own version."""

    reset_running_requests: bool = False
    reset_external: bool = False


routes = APIRouter(dependencies=[FOR_ADMINS])


@routes.post("/pause", dependencies=no_body("mode", "clear_cache", "wait_for_inflight_requests"))
async def pause(
    call: Call,
    mode: Annotated[PauseMode, Query(description="For the requests under way")] = "abort",
    clear_cache: Annotated[bool, Query(description="Free the idle cached prefixes")] = True,
    wait_for_inflight_requests: Annotated[bool, Query(description="As mode=wait")] = False,
) -> dict[str, str]:
    """Later requests wait until `/resume`."""
    await call.gateway.controls.pause("wait" if wait_for_inflight_requests else mode)
    if clear_cache:
        await call.gateway.controls.clear_prefixes()
    return {"status": "paused"}


@routes.post("/resume", dependencies=no_body())
async def resume(call: Call) -> dict[str, str]:
    await call.gateway.controls.resume()
    return {"status": "resumed"}


@routes.get("/is_paused", dependencies=no_body())
async def is_paused(call: Call) -> dict[str, bool]:
    return {"is_paused": (await call.gateway.router.standby()).pause is not None}


@routes.post("/sleep", dependencies=[only_query("level")], openapi_extra=takes(SleepBody, False))
async def sleep(
    call: Call, level: Annotated[int, Query(description="0 keeps the weights in place")] = 1
) -> dict[str, str]:
    """Give the devices' memory back. Requests under way go on after `/wake_up`."""
    body = await call.read_optional(SleepBody)
    await call.gateway.controls.sleep(level if body.level is None else body.level)
    return {"status": "asleep"}


@routes.post(
    "/wake_up", dependencies=[only_query(repeatable="tags")], openapi_extra=takes(WakeBody, False)
)
async def wake_up(
    call: Call, tags: Annotated[list[str] | None, Query(description="weights, kv_cache")] = None
) -> dict[str, str]:
    body = await call.read_optional(WakeBody)
    await call.gateway.controls.wake_up([*body.tags, *(tags or ())])
    return {"status": "woken"}


@routes.get("/is_sleeping", dependencies=no_body())
async def is_sleeping(call: Call) -> dict[str, bool]:
    return {"is_sleeping": bool((await call.gateway.router.standby()).given_back)}


@routes.post(
    "/reset_prefix_cache",
    dependencies=[only_query(*ResetBody.model_fields)],
    openapi_extra=takes(ResetBody, False),
)
async def reset_prefix_cache(call: Call) -> dict[str, bool]:
    await call.read_optional(ResetBody)
    await call.gateway.controls.clear_prefixes()
    return {"success": True}
