"""Scales the engine replicas by the router's count of running and queued sequences.

Serve's own policy counts requests through a deployment's handle. Ours go straight to shard 0, so
it would always see none.
"""

import math
from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from loramux.config import Settings

METRIC = "wanted_replicas"
_SCALE_UP_DELAY_S = 2.0


def deployment_options(settings: Settings) -> dict[str, Any]:
    if settings.max_replicas in (None, settings.replicas):
        return {"num_replicas": settings.replicas}
    config = AutoscalingConfig(
        min_replicas=settings.replicas,
        max_replicas=settings.max_replicas or settings.replicas,
        metrics_interval_s=1.0,
        look_back_period_s=3.0,
        upscale_delay_s=_SCALE_UP_DELAY_S,
        downscale_delay_s=settings.scale_down_delay_s,
        policy=AutoscalingPolicy(policy_function=f"{__name__}:choose_replica_count"),
    )
    return {"autoscaling_config": config}


def choose_replica_count(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Enough that nothing has to queue. Serve applies the bounds and the delays."""
    # Every replica relays the same figure for the whole fleet, averaged over the look-back period.
    wanted = (context.aggregated_metrics or {}).get(METRIC, {}).values()
    return math.ceil(max(wanted, default=context.target_num_replicas)) or 1, {}
