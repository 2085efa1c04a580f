"""`/v1/tenants`: tenants and their keys, for admins."""

import contextlib
from collections.abc import Awaitable
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field, model_validator

from loramux.api.body import Body, check_count
from loramux.api.caller import Call, Caller, takes
from loramux.api.routes.strict import FOR_ADMINS, no_body, only_query
from loramux.config import TenantSettings, TenantTerms
from loramux.errors import UnavailableError
from loramux.gateway import limits
from loramux.router.tenants import DeletedTenant, NewKey, TenantInfo

_Answer = TypeVar("_Answer")


routes = APIRouter(prefix="/v1/tenants", dependencies=[FOR_ADMINS])


class TenantBody(TenantTerms):
    @model_validator(mode="before")
    @classmethod
    def _refuse_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        check_count(values, limits.MAX_FIELDS)
        if values.keys() & (TenantSettings.model_fields.keys() - TenantTerms.model_fields.keys()):
            raise ValueError("Keys are made by POST /v1/tenants/{name}/keys")
        return {name: value for name, value in values.items() if value is not None}


class KeyBody(Body):
    label: str = Field("", max_length=256, description="To tell the tenant's keys apart")


class TenantList(BaseModel):
    object: Literal["list"] = "list"
    data: list[TenantInfo]


@routes.get("", dependencies=no_body())
async def list_tenants(call: Call) -> TenantList:
    return TenantList(data=await call.gateway.router.list_tenants())


@routes.get("/{name}", dependencies=no_body())
async def show_tenant(call: Call, name: str) -> TenantInfo:
    return await call.gateway.router.describe_tenant(name)


@routes.put("/{name}", openapi_extra=takes(TenantBody, required=False), dependencies=[only_query()])
async def put_tenant(call: Call, name: str) -> TenantInfo:
    """Create a tenant, or replace its settings. What the body leaves out gets its default."""
    terms = TenantTerms(**dict(await call.read_optional(TenantBody)))
    return await _change(call, call.gateway.router.put_tenant(call.actor, name, terms))


@routes.delete("/{name}", dependencies=no_body("adapters"))
async def delete_tenant(
    call: Call,
    name: str,
    adapters: Annotated[Literal["keep", "delete"], Query(description="Its own adapters")] = "keep",
) -> DeletedTenant:
    deleting = call.gateway.router.delete_tenant(call.actor, name, adapters == "delete")
    return await _change(call, deleting)


@routes.post(
    "/{name}/keys", openapi_extra=takes(KeyBody, required=False), dependencies=[only_query()]
)
async def create_key(call: Call, name: str, response: Response) -> NewKey:
    """This answer is the only place where the key ever appears."""
    response.headers["cache-control"] = "no-store"
    body = await call.read_optional(KeyBody)
    return await _change(call, call.gateway.router.add_key(call.actor, name, body.label))


@routes.delete("/{name}/keys/{id}", dependencies=no_body())
async def revoke_key(call: Call, name: str, id: str) -> dict[str, Any]:
    """Requests that are running finish."""
    await _change(call, call.gateway.router.revoke_key(call.actor, name, id))
    return {"id": id, "deleted": True}


async def _change(call: Caller, change: Awaitable[_Answer]) -> _Answer:
    """At this ingress, a change is in force by the time it is answered."""
    answer = await change
    with contextlib.suppress(UnavailableError):  # it has been made, and a new key must be told
        await call.gateway.roster.catch_up()
    return answer
