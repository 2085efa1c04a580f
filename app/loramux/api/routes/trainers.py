"""What trainers ask a vLLM server about itself, and the answer to their sending whole weights."""

from importlib.metadata import version
from typing import Any, Literal, NoReturn

from fastapi import APIRouter

from loramux.api.caller import Call
from loramux.api.routes.strict import no_body
from loramux.errors import RequestError, UnavailableError

NO_LIMIT = 2**31 - 1

_WHOLE_WEIGHT_PATHS = (
    "/get_world_size",  # the first step to a process group, in which a trainer would hang
    "/init_weight_transfer_engine",
    "/start_weight_update",
    "/update_weights",
    "/finish_weight_update",
    "/init_broadcaster",
    "/init_weights_update_group",
    "/update_weights_from_disk",
    "/update_weights_from_distributed",
    "/update_weights_from_tensor",
)

routes = APIRouter()


@routes.get("/version", dependencies=no_body())
async def show_version(call: Call) -> dict[str, str]:
    call.require_admin()
    return {"version": version("loramux")}


@routes.get("/server_info", dependencies=no_body("config_format"))
async def show_server_info(
    call: Call, config_format: Literal["json", "text"] = "json"
) -> dict[str, Any]:
    """The part of vLLM's configuration that trainers read. It is JSON in either format."""
    call.require_admin()
    if not (replicas := (await call.gateway.router.status())["replicas"]):
        raise UnavailableError("No engine replica is running")
    settings = call.gateway.settings
    return {
        "vllm_config": {
            "model_config": {
                "served_model_name": settings.base_name,
                "dtype": f"torch.{replicas[0]['dtype']}",
                "max_model_len": min(each["max_model_len"] for each in replicas),
                "logprobs_mode": settings.logprobs_mode,
                "return_sampling_mask": False,
            },
            "lora_config": {"max_lora_rank": NO_LIMIT, "max_loras": NO_LIMIT},
            # Trainers read this as the number of servers that one load would have to reach.
            "parallel_config": {"data_parallel_size": 1},
            # At null, TRL would name a flag of vLLM's. This leads it on to the refusal below.
            "weight_transfer_config": {"backend": "adapters"},
        }
    }


@routes.post("/finish_session", dependencies=no_body("session_id"))
async def finish_session(call: Call, session_id: str = "") -> dict[str, str]:
    """Trainers end each rollout's session at their router. We keep none, so nothing is freed."""
    return {"status": "finished"}


async def _refuse_whole_weights(call: Call) -> NoReturn:
    call.require_admin()
    raise RequestError(
        "This server's base weights never change, so it takes no whole or merged weights. Train a "
        "LoRA adapter, save it unmerged, and POST its name and folder to /v1/load_lora_adapter. In "
        "TRL, AsyncGRPOTrainer does that when it is given a peft_config"
    )


for _path in _WHOLE_WEIGHT_PATHS:
    routes.add_api_route(
        _path,
        _refuse_whole_weights,
        methods=["GET", "POST"],
        response_model=None,
        include_in_schema=False,
    )
