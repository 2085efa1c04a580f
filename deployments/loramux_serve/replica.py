"""An engine replica: one copy of the model, split over `tensor_parallel` shard actors.

This process holds no weights and sees no requests. It starts the shards, carries their reports to
the router, and lets them finish their requests when Serve stops it. If one shard dies it kills the
rest and fails its health check, so that Serve starts a new replica.
"""

import asyncio
import logging
from typing import Any, cast

import ray
from ray import serve
from ray.exceptions import RayTaskError
from ray.serve.handle import DeploymentHandle
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from loramux.config import Settings
from loramux.errors import LoramuxError, UnavailableError
from loramux.transport.engine_host import EngineHost
from loramux.transport.reporter import Reporter
from loramux_serve import autoscaling
from loramux_serve.placement import Placement
from loramux_serve.remote import Remote, connect_to_router, leader_name
from loramux_serve.shard import ShardActor

_log = logging.getLogger(__name__)


class EngineReplica:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, settings: Settings, placement: Placement, router: DeploymentHandle[Any]
    ) -> None:
        self._name = serve.get_replica_context().replica_id.unique_id
        self._max_sequences = settings.max_sequences
        self._shards = await start_shards(settings, placement, self._name)
        leader, *others = self._shards
        address = await leader.open_rendezvous.remote() if others else None
        following = [
            asyncio.ensure_future(shard.follow.remote(tp_rank, address))
            for tp_rank, shard in enumerate(others, 1)
        ]
        # A follower that fails would leave shard 0 waiting for it, so whichever ends first decides.
        await _first(asyncio.ensure_future(leader.lead.remote()), *following)

        host = cast(EngineHost, Remote(leader.call, "Shard 0"))
        self._reporter = Reporter(self._name, host, connect_to_router(router, settings))
        self._watching = asyncio.create_task(self._watch(following))

    async def check_health(self) -> None:
        if self._watching.done():
            raise UnavailableError(f"Replica {self._name} is down: {self._watching.result()}")

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {autoscaling.METRIC: self._reporter.fleet_demand / self._max_sequences}

    async def __del__(self) -> None:
        """Serve awaits this on scale-down and redeploy, for up to `drain_timeout_s`."""
        if hasattr(self, "_watching"):
            self._reporter.drain()
            await self._watching

    async def _watch(self, following: list[asyncio.Future[Any]]) -> str:
        """Return why the replica has ended."""
        reporting = asyncio.create_task(self._reporter.run())
        try:
            await _first(reporting, *following)
            return "it has stopped"
        except Exception as error:
            _log.error("Replica %s is down: %r", self._name, error)
            return repr(error)
        finally:
            # At once, so that ingresses fail over without waiting for Serve's health checks.
            reporting.cancel()
            for shard in self._shards:
                ray.kill(shard)
            await asyncio.gather(self._reporter.sign_off(), *following, return_exceptions=True)


async def start_shards(settings: Settings, placement: Placement, replica: str) -> list[Any]:
    """One actor in each of the current placement group's shard bundles, each with its device."""
    tp_ranks = range(settings.tensor_parallel)
    shards = [_start_shard(settings, placement, replica, tp_rank) for tp_rank in tp_ranks]
    gpus = await asyncio.gather(*(shard.gpu.remote() for shard in shards))
    await asyncio.gather(*(shard.claim_device.remote(gpus) for shard in shards))
    return shards


def _start_shard(settings: Settings, placement: Placement, replica: str, tp_rank: int) -> Any:
    bundle_index = tp_rank + 1
    group = ray.util.get_current_placement_group()
    assert group is not None
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle_index)
    actor: Any = ray.remote(ShardActor)
    return actor.options(
        name=leader_name(replica) if tp_rank == 0 else f"loramux-{replica}-shard{tp_rank}",
        num_cpus=placement.bundles[bundle_index]["CPU"],
        num_gpus=placement.gpus_per_shard,
        scheduling_strategy=strategy,
        enable_task_events=False,
    ).remote(settings, placement)


async def _first(*futures: asyncio.Future[Any]) -> None:
    """Wait for one to end, and raise what it raised."""
    done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    try:
        for future in done:
            future.result()
    except RayTaskError as error:
        if isinstance(error.cause, LoramuxError):
            raise error.cause from None
        raise
