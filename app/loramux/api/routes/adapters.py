"""`/v1/adapters`: add, swap, split, list, roll back and remove."""

import json
from typing import Annotated, Any, Self

from fastapi import APIRouter, Query
from pydantic import Field, Json, field_validator, model_validator
from starlette.datastructures import UploadFile

from loramux.actor import Actor
from loramux.adapters.limits import (
    MAX_ADAPTER_BYTES,
    MAX_COMPOSITION_PARTS,
    MAX_METADATA_BYTES,
    MAX_METADATA_LEVELS,
    MAX_SPLIT_SIDES,
)
from loramux.adapters.ref import check_new_name
from loramux.adapters.sources.source import Source
from loramux.adapters.sources.upload import UploadSource
from loramux.adapters.store.manifest import Metadata
from loramux.api.body import Body, Items, Reference
from loramux.api.caller import Call, Caller, parse, takes
from loramux.api.routes.strict import OnBehalfOf, no_body, only_query, refuse_repeats
from loramux.errors import RequestError
from loramux.gateway import limits
from loramux.router.listing import AdapterDetails, AdapterList

routes = APIRouter(prefix="/v1/adapters")


class Part(Body):
    adapter: Reference
    weight: float = 1.0


class Share(Body):
    adapter: Reference
    weight: float = Field(1.0, ge=0)


class NameFields(Body):
    name: str
    pinned: bool | None = None
    dry_run: bool = False
    metadata: Metadata | None = Field(None, description="Kept with the version, in its history")

    @field_validator("metadata")
    @classmethod
    def _check_metadata(cls, metadata: Metadata | None) -> Metadata | None:
        text = json.dumps(metadata, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        if len(text.encode()) > MAX_METADATA_BYTES:
            raise ValueError(f"as JSON it is past the limit of {MAX_METADATA_BYTES} bytes")
        if _count_levels(metadata) > MAX_METADATA_LEVELS:
            raise ValueError(f"it is nested past the limit of {MAX_METADATA_LEVELS} levels")
        return metadata


class UploadFields(NameFields):
    metadata: Json[Metadata] | None = None


class AdapterBody(NameFields):
    source: Reference | None = None
    compose: Items[Part] = Field([], max_length=MAX_COMPOSITION_PARTS)
    split: Items[Share] = Field([], max_length=MAX_SPLIT_SIDES)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.source is not None) + bool(self.compose) + bool(self.split) != 1:
            raise ValueError("Give one of `source`, `compose` and `split`")
        if self.split and not any(share.weight for share in self.split):
            raise ValueError("Some side of a split must have a weight above 0")
        if self.split and self.metadata is not None:
            raise ValueError("`metadata` belongs to a version, and a split adds none")
        return self


class RollbackBody(Body):
    version: Reference | None = Field(None, description="Any kept one; default: the previous")


@routes.post("", openapi_extra=takes(AdapterBody), dependencies=[only_query("tenant")])
async def add_adapter(call: Call, tenant: OnBehalfOf = None) -> AdapterDetails:
    """JSON as described here, or a multipart form with `name` and `files`."""
    actor, gateway = call.acting_for(tenant), call.gateway
    if tenant is not None:  # before any file is taken in
        await gateway.router.owner_of_new(actor)
        await gateway.roster.catch_up()
    if call.request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await _add_uploaded(call, actor)
    body = await call.read(AdapterBody)
    if body.split:
        check_new_name(body.name, gateway.settings.base_name)
        weights = [(share.adapter, share.weight) for share in body.split]
        return await gateway.router.divide(actor, body.name, weights, body.pinned, body.dry_run)
    if body.source is not None:
        return await _add(call, actor, body, await gateway.admin.parse_source(actor, body.source))
    parts = [(part.adapter, part.weight) for part in body.compose]
    return await _add(call, actor, body, await gateway.admin.compose(actor, parts))


@routes.get("", dependencies=no_body("limit", "after", "search", "tenant"))
async def list_adapters(
    call: Call,
    limit: Annotated[int, Query(ge=1, le=limits.MAX_PAGE_SIZE)] = 100,
    after: str = "",
    search: str = "",
    tenant: OnBehalfOf = None,
) -> AdapterList:
    """In order of name. For the next page, pass the last name as `after`."""
    return await call.gateway.router.list_adapters(call.acting_for(tenant), search, after, limit)


@routes.post(
    "/{name:path}/rollback",
    openapi_extra=takes(RollbackBody, required=False),
    dependencies=[only_query("tenant")],
)
async def roll_back_adapter(call: Call, name: str, tenant: OnBehalfOf = None) -> AdapterDetails:
    body = await call.read_optional(RollbackBody)
    return await call.gateway.router.rollback(call.acting_for(tenant), name, body.version)


@routes.get("/{name:path}", dependencies=no_body("tenant"))
async def show_adapter(call: Call, name: str, tenant: OnBehalfOf = None) -> AdapterDetails:
    return await call.gateway.router.describe(call.acting_for(tenant), name)


@routes.delete("/{name:path}", dependencies=no_body("tenant"))
async def remove_adapter(call: Call, name: str, tenant: OnBehalfOf = None) -> dict[str, Any]:
    await call.gateway.router.remove(call.acting_for(tenant), name)
    return {"name": name, "deleted": True}


async def _add_uploaded(call: Caller, actor: Actor) -> AdapterDetails:
    max_bytes = call.gateway.roster.terms(actor.acting_as).max_adapter_bytes or MAX_ADAPTER_BYTES
    request = call.limited(max_bytes + limits.MAX_BODY_BYTES)
    async with request.form(max_files=limits.MAX_UPLOADED_FILES, max_fields=16) as form:
        refuse_repeats(name for name, _ in form.multi_items() if name != "files")
        fields = parse(UploadFields, {name: form[name] for name in form if name != "files"})
        uploads = [each for each in form.getlist("files") if isinstance(each, UploadFile)]
        files = {upload.filename or "": upload.file for upload in uploads}
        if not files or len(files) < len(form.getlist("files")):
            raise RequestError("Send each of the adapter's files once, as `files`", "files")
        return await _add(call, actor, fields, UploadSource(files))


async def _add(call: Caller, actor: Actor, fields: NameFields, source: Source) -> AdapterDetails:
    return await call.gateway.admin.add(
        actor, fields.name, source, fields.pinned, dry_run=fields.dry_run, metadata=fields.metadata
    )


def _count_levels(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_count_levels, value), default=0) if isinstance(value, list) else 0
