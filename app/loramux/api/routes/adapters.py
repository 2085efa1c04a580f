"""`/v1/adapters`: add, swap, list, roll back and remove."""

from typing import Annotated, Any, Self

from fastapi import APIRouter, Query
from pydantic import Field, model_validator
from starlette.datastructures import UploadFile

from loramux.adapters.limits import MAX_ADAPTER_BYTES, MAX_COMPOSITION_PARTS
from loramux.adapters.sources.source import Source
from loramux.adapters.sources.upload import UploadSource
from loramux.api.body import Body, Items, Reference
from loramux.api.caller import Call, Caller, parse, takes
from loramux.api.routes.strict import no_body, only_query, refuse_repeats
from loramux.errors import RequestError
from loramux.gateway import limits
from loramux.router.listing import AdapterInfo, AdapterList

routes = APIRouter(prefix="/v1/adapters")

OnBehalfOf = Annotated[
    str | None, Query(description="For an admin: whose adapters, even a removed tenant's")
]


class Part(Body):
    adapter: Reference
    weight: float = 1.0


class UploadFields(Body):
    name: str
    pinned: bool | None = None
    dry_run: bool = False


class AdapterBody(UploadFields):
    source: Reference | None = None
    compose: Items[Part] = Field([], max_length=MAX_COMPOSITION_PARTS)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.source is None) == (not self.compose):
            raise ValueError("Give either `source` or `compose`")
        return self


@routes.post("", openapi_extra=takes(AdapterBody), dependencies=[only_query()])
async def add_adapter(call: Call) -> AdapterInfo:
    """JSON as described here, or a multipart form with `name` and `files`."""
    if call.request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await _add_uploaded(call)
    body, admin = await call.read(AdapterBody), call.gateway.admin
    if body.source is not None:
        return await _add(call, body, await admin.parse_source(call.tenant, body.source))
    parts = [(part.adapter, part.weight) for part in body.compose]
    return await _add(call, body, await admin.compose(call.tenant, parts))


@routes.get("", dependencies=no_body("limit", "after", "search", "tenant"))
async def list_adapters(
    call: Call,
    limit: Annotated[int, Query(ge=1, le=limits.MAX_PAGE_SIZE)] = 100,
    after: str = "",
    search: str = "",
    tenant: OnBehalfOf = None,
) -> AdapterList:
    """In order of name. For the next page, pass the last name as `after`."""
    return await call.gateway.router.list_adapters(call.tenant, search, after, limit, tenant)


@routes.post("/{name:path}/rollback", dependencies=no_body())
async def roll_back_adapter(call: Call, name: str) -> AdapterInfo:
    return await call.gateway.router.rollback(call.tenant, name)


@routes.get("/{name:path}", dependencies=no_body())
async def show_adapter(call: Call, name: str) -> AdapterInfo:
    return await call.gateway.router.describe(call.tenant, name)


@routes.delete("/{name:path}", dependencies=no_body("tenant"))
async def remove_adapter(call: Call, name: str, tenant: OnBehalfOf = None) -> dict[str, Any]:
    await call.gateway.router.remove(call.tenant, name, tenant)
    return {"name": name, "deleted": True}


async def _add_uploaded(call: Caller) -> AdapterInfo:
    limits_of_tenant = call.gateway.settings.tenants.get(call.tenant)
    max_bytes = (limits_of_tenant and limits_of_tenant.max_adapter_bytes) or MAX_ADAPTER_BYTES
    request = call.limited(max_bytes + limits.MAX_BODY_BYTES)
    async with request.form(max_files=limits.MAX_UPLOADED_FILES, max_fields=16) as form:
        refuse_repeats(name for name, _ in form.multi_items() if name != "files")
        fields = parse(UploadFields, {name: form[name] for name in form if name != "files"})
        uploads = [each for each in form.getlist("files") if isinstance(each, UploadFile)]
        files = {upload.filename or "": upload.file for upload in uploads}
        if not files or len(files) < len(form.getlist("files")):
            raise RequestError("Send each of the adapter's files once, as `files`", "files")
        return await _add(call, fields, UploadSource(files))


async def _add(call: Caller, fields: UploadFields, source: Source) -> AdapterInfo:
    return await call.gateway.admin.add(
        call.tenant, fields.name, source, pinned=fields.pinned, dry_run=fields.dry_run
    )
