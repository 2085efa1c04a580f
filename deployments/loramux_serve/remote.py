"""Lets an object in another process be used as if it were in this one."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import ray
from ray.exceptions import RayTaskError

from loramux.config import Settings
from loramux.errors import LoramuxError, UnavailableError
from loramux.transport.messages import MAX_OUTAGE_S


class Remote:
    """`await Remote(actor.call, ...).poll(1)` runs `poll(1)` on an object inside the actor.

    `call` is a method of an actor or a Serve deployment that hands its work to `call_locally`.
    Errors of loramux's own arrive as themselves. Any other failure is an `UnavailableError`.
    """

    def __init__(self, call: Any, label: str, *extra: object) -> None:
        self._call, self._label, self._extra = call, label, extra

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        async def call(*arguments: Any) -> Any:
            try:
                # A handle holds its calls for as long as its deployment has no replica.
                async with asyncio.timeout(MAX_OUTAGE_S):
                    result = await self._call.remote(method, arguments, *self._extra)
            except asyncio.CancelledError:
                task = asyncio.current_task()
                if task is None or task.cancelling():
                    raise
                raise UnavailableError(f"{self._label} dropped a call") from None
            except Exception as error:
                cause = error.cause if isinstance(error, RayTaskError) else error
                summary = f"{type(cause).__name__}: {cause}".splitlines()[0].rstrip(": ")
                raise UnavailableError(f"{self._label} did not answer: {summary}") from error
            if isinstance(result, LoramuxError):
                raise result
            return result

        return call


async def call_locally(target: object, method: str, arguments: tuple[Any, ...]) -> Any:
    try:
        return await getattr(target, method)(*arguments)
    except LoramuxError as error:
        return error  # raised, it would be wrapped by Ray and logged as a crash


def identify_model(settings: Settings) -> tuple[object, ...]:
    return settings.model, settings.revision, settings.random_weights


def connect_to_router(handle: Any, settings: Settings) -> Any:
    """Each call names its sender's model: in a redeploy, old and new run side by side."""
    return Remote(handle.call, "The router", identify_model(settings))


def leader_name(replica: str) -> str:
    return f"loramux-{replica}-shard0"


async def connect_to_engine(replica: str) -> Any:
    """Reach shard 0 by its name: a Serve handle cannot reach a replica that is draining."""
    try:
        leader = await asyncio.to_thread(ray.get_actor, leader_name(replica))
    except ValueError:
        raise UnavailableError(f"Replica {replica} has gone") from None
    return Remote(leader.call, f"Replica {replica}")
