"""vLLM's and SGLang's routes for adapters, so that their users' scripts and trainers work here."""

from collections.abc import Awaitable
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse

from loramux.actor import Actor
from loramux.api.body import Body, Reference
from loramux.api.caller import Call, Caller, takes
from loramux.api.replies import json_response
from loramux.api.routes.strict import OnBehalfOf, only_query
from loramux.errors import LoramuxError
from loramux.gateway import limits

routes = APIRouter()

_TENANT_ONLY = [only_query("tenant")]


class UnloadBody(Body):
    lora_name: Reference
    lora_int_id: int | None = None  # vLLM's and SGLang's own numbering; the name decides here
    lora_id: str | None = None


class LoadBody(UnloadBody):
    lora_path: Reference
    load_inplace: bool = False
    is_3d_lora_weight: bool = False  # vLLM's hint for experts; the tensors' names decide here
    pinned: bool | None = None


@routes.post("/v1/load_lora_adapter", dependencies=_TENANT_ONLY, openapi_extra=takes(LoadBody))
async def load_as_in_vllm(call: Call, tenant: OnBehalfOf = None) -> Response:
    name = await _load(call, call.acting_for(tenant))
    return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")


@routes.post("/v1/unload_lora_adapter", dependencies=_TENANT_ONLY, openapi_extra=takes(UnloadBody))
async def unload_as_in_vllm(call: Call, tenant: OnBehalfOf = None) -> Response:
    name = await _unload(call, call.acting_for(tenant))
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


@routes.post(
    "/load_lora_adapter",
    dependencies=[only_query("tenant", "weight_version")],
    openapi_extra=takes(LoadBody),
)
async def load_as_in_sglang(
    call: Call,
    tenant: OnBehalfOf = None,
    weight_version: Annotated[int | None, Query(description="prime-rl's step. Not used")] = None,
) -> Response:
    actor = call.acting_for(tenant)
    return await _answer_as_in_sglang(call, actor, _load(call, actor))


@routes.post("/unload_lora_adapter", dependencies=_TENANT_ONLY, openapi_extra=takes(UnloadBody))
async def unload_as_in_sglang(call: Call, tenant: OnBehalfOf = None) -> Response:
    actor = call.acting_for(tenant)
    return await _answer_as_in_sglang(call, actor, _unload(call, actor))


@routes.post(
    "/skyrl/v1/load_lora_adapter", dependencies=_TENANT_ONLY, openapi_extra=takes(LoadBody)
)
async def load_as_in_skyrl(call: Call, tenant: OnBehalfOf = None) -> dict[str, str]:
    """SkyRL adds this route to its vLLM servers. It always replaces a name that exists."""
    return {"status": "ok", "lora_name": await _load(call, call.acting_for(tenant), replace=True)}


async def _load(call: Caller, actor: Actor, replace: bool = False) -> str:
    body, admin = await call.read(LoadBody), call.gateway.admin
    source = await admin.parse_source(actor, body.lora_path)
    replace = replace or body.load_inplace or call.gateway.settings.replace_on_load
    await admin.add(actor, body.lora_name, source, body.pinned, replace=replace)
    return body.lora_name


async def _unload(call: Caller, actor: Actor) -> str:
    body = await call.read(UnloadBody)
    await call.gateway.router.remove(actor, body.lora_name)
    return body.lora_name


async def _answer_as_in_sglang(call: Caller, actor: Actor, change: Awaitable[str]) -> Response:
    failure = ""
    try:
        await change
    except LoramuxError as error:
        failure = error.message
    loaded = await call.gateway.router.list_sources(actor, limits.MAX_PAGE_SIZE)
    content = {"success": not failure, "error_message": failure, "loaded_adapters": loaded}
    return json_response(content, 400 if failure else 200)
