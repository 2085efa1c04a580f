"""Turns settings into a Ray Serve application: ingresses, one router, and engine replicas."""

from collections.abc import Mapping
from typing import Any

from ray import serve

from loramux.config import Settings
from loramux_serve import autoscaling
from loramux_serve.defaults import complete
from loramux_serve.ingress import Ingress
from loramux_serve.placement import plan_placement
from loramux_serve.replica import EngineReplica
from loramux_serve.router import RouterReplica

# The router admits and queues requests. Under Serve's own limit on ongoing requests, some would
# wait in Serve, where no quota, fair share or deadline of ours applies.
_UNLIMITED = 1_000_000
# In Serve's throughput mode handles speak gRPC, whose default of 4 MiB a message is less than an
# adapter's tensors, a long list of names, or all that an ingress tells a restarted router.
_ENVIRONMENT = {"RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1)}


def build_app(args: Mapping[str, Any] | Settings) -> serve.Application:
    """`args` are the settings. The result can be run, or bound into another Serve application."""
    return assemble(args if isinstance(args, Settings) else Settings.parse(args), max_failures=3)


def assemble(settings: Settings, max_failures: int) -> serve.Application:
    """Serve gives up on a first start, or on a redeploy, once `max_failures` replicas have failed.

    A redeploy stops the only router before it starts the next, so one mishap must not end it.
    """
    settings = complete(settings)
    placement = plan_placement(settings)
    common: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": 0, "runtime_env": {"env_vars": _ENVIRONMENT}},
        "max_ongoing_requests": _UNLIMITED,
        "graceful_shutdown_wait_loop_s": 0.2,
        "health_check_period_s": 1,
        "health_check_timeout_s": 30,
        "max_constructor_retry_count": max_failures,
    }
    router = serve.deployment(
        RouterReplica,
        name="Router",
        graceful_shutdown_timeout_s=1,  # long polls never stop coming, and callers reconnect
        logging_config={"enable_access_log": False},
        **common,
    ).bind(settings)
    engines = serve.deployment(
        EngineReplica,
        name="Engine",
        placement_group_bundles=placement.bundles,
        placement_group_strategy="PACK",
        graceful_shutdown_timeout_s=settings.drain_timeout_s,
        **autoscaling.deployment_options(settings),
        **common,
    ).bind(settings, placement, router)
    application: serve.Application = serve.deployment(
        Ingress,
        name="Ingress",
        num_replicas=settings.ingress_replicas,
        graceful_shutdown_timeout_s=settings.drain_timeout_s,
        **common,
    ).bind(settings, router, engines)
    return application
