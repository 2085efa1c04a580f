"""vLLM's and SGLang's routes for adapters, so that their users' scripts work here."""

from collections.abc import Awaitable

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from loramux.api.body import Body, Reference
from loramux.api.caller import Call, Caller, takes
from loramux.api.replies import json_response
from loramux.api.routes.strict import only_query
from loramux.errors import LoramuxError
from loramux.gateway import limits

routes = APIRouter(dependencies=[only_query()])


class UnloadBody(Body):
    lora_name: Reference
    lora_int_id: int | None = None  # vLLM's and SGLang's own numbering; the name decides here
    lora_id: str | None = None


class LoadBody(UnloadBody):
    lora_path: Reference
    load_inplace: bool = False
    is_3d_lora_weight: bool = False  # vLLM's hint for experts; the tensors' names decide here
    pinned: bool | None = None


@routes.post("/v1/load_lora_adapter", openapi_extra=takes(LoadBody))
async def load_as_in_vllm(call: Call) -> Response:
    name = await _load(call)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")


@routes.post("/v1/unload_lora_adapter", openapi_extra=takes(UnloadBody))
async def unload_as_in_vllm(call: Call) -> Response:
    name = await _unload(call)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


@routes.post("/load_lora_adapter", openapi_extra=takes(LoadBody))
async def load_as_in_sglang(call: Call) -> Response:
    return await _answer_as_in_sglang(call, _load(call))


@routes.post("/unload_lora_adapter", openapi_extra=takes(UnloadBody))
async def unload_as_in_sglang(call: Call) -> Response:
    return await _answer_as_in_sglang(call, _unload(call))


async def _load(call: Caller) -> str:
    body, admin = await call.read(LoadBody), call.gateway.admin
    source = await admin.parse_source(call.tenant, body.lora_path)
    await admin.add(call.tenant, body.lora_name, source, body.pinned, replace=body.load_inplace)
    return body.lora_name


async def _unload(call: Caller) -> str:
    body = await call.read(UnloadBody)
    await call.gateway.router.remove(call.tenant, body.lora_name)
    return body.lora_name


async def _answer_as_in_sglang(call: Caller, change: Awaitable[str]) -> Response:
    failure = ""
    try:
        await change
    except LoramuxError as error:
        failure = error.message
    loaded = await call.gateway.router.list_sources(call.tenant, limits.MAX_PAGE_SIZE)
    content = {"success": not failure, "error_message": failure, "loaded_adapters": loaded}
    return json_response(content, 400 if failure else 200)
