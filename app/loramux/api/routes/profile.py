"""`POST /v1/profile`: a torch profile of a replica while it serves."""

from fastapi import APIRouter, Response
from pydantic import Field

from loramux.api.body import Body, Reference
from loramux.api.caller import Call, takes
from loramux.errors import RequestError, UnavailableError
from loramux.transport.profiler import MAX_SECONDS, MAX_STEPS

routes = APIRouter()


class ProfileBody(Body):
    replica: Reference | None = Field(None, description="By default, the busiest")
    steps: int = Field(10, ge=1, le=MAX_STEPS)
    seconds: float = Field(10.0, gt=0, le=MAX_SECONDS)


@routes.post("/v1/profile", openapi_extra=takes(ProfileBody), response_class=Response)
async def record_profile(call: Call) -> Response:
    """A gzipped Chrome trace of shard 0's next `steps`, or of as many as come in `seconds`."""
    call.require_admin()
    if query := call.request.query_params:
        raise RequestError(f"Give {next(iter(query))[:100]!r} in the JSON body, not in the URL")
    body = await call.read(ProfileBody)
    replicas = (await call.gateway.router.status())["replicas"]
    loads = {each["name"]: each["num_running"] for each in replicas if each["state"] != "lost"}
    if not loads:
        raise UnavailableError("No engine replica is running")
    name = max(loads, key=loads.__getitem__) if body.replica is None else body.replica
    if name not in loads:
        raise RequestError(f"No replica is named {name!r}; there are {', '.join(loads)}", "replica")
    host = await call.gateway.connect(name)
    trace = await host.profile(body.steps, body.seconds)
    headers = {"x-replica": name, "x-num-steps": str(trace.num_steps)}
    return Response(trace.gzipped_json, media_type="application/gzip", headers=headers)
