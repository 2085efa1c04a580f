"""`GET /v1/exports/{model}`: one version's files, as a tar archive."""

from collections.abc import Iterator
from typing import IO

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from loramux.adapters.files import read_blocks
from loramux.api.caller import Call
from loramux.api.routes.strict import OnBehalfOf, no_body

routes = APIRouter()


@routes.get("/v1/exports/{model:path}", dependencies=no_body("tenant"), response_class=Response)
async def export_adapter(call: Call, model: str, tenant: OnBehalfOf = None) -> Response:
    """`model` is `name` or `name@version`. Unpacked, the archive is a folder that PEFT loads."""
    version, archive = await call.gateway.admin.export(call.acting_for(tenant), model)
    headers = {"x-adapter-version": version, "content-length": str(archive.tell())}
    return StreamingResponse(_read(archive), headers=headers, media_type="application/x-tar")


def _read(archive: IO[bytes]) -> Iterator[bytes]:
    with archive:
        archive.seek(0)
        yield from read_blocks(archive)
