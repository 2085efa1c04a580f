"""vLLM's routes for trainers that pause the engines, or share their GPUs."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from loramux.api.caller import Call
from loramux.api.routes.strict import no_body
from loramux.standby import PauseMode


async def _require_admin(call: Call) -> None:
    call.require_admin()


routes = APIRouter(dependencies=[Depends(_require_admin)])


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


@routes.post("/sleep", dependencies=no_body("level"), response_class=Response)
async def sleep(
    call: Call, level: Annotated[int, Query(description="0 keeps the weights in place")] = 1
) -> None:
    """Give the devices' memory back. Requests under way go on after `/wake_up`."""
    await call.gateway.controls.sleep(level)


@routes.post("/wake_up", dependencies=no_body(repeatable="tags"), response_class=Response)
async def wake_up(
    call: Call, tags: Annotated[list[str] | None, Query(description="weights, kv_cache")] = None
) -> None:
    await call.gateway.controls.wake_up(tags)


@routes.get("/is_sleeping", dependencies=no_body())
async def is_sleeping(call: Call) -> dict[str, bool]:
    return {"is_sleeping": bool((await call.gateway.router.standby()).given_back)}


@routes.post(
    "/reset_prefix_cache", dependencies=no_body("reset_running_requests", "reset_external")
)
async def reset_prefix_cache(call: Call) -> dict[str, bool]:
    """vLLM's options change nothing, since a running request's KV belongs to its own version."""
    await call.gateway.controls.clear_prefixes()
    return {"success": True}
