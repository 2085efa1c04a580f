"""Pausing and sleeping, for a trainer that needs the engines to hold still or to make room."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from loramux.errors import RequestError, UnavailableError

PauseMode = Literal["keep", "wait", "abort"]
"""What becomes of the requests under way. Later ones wait for the end of the pause."""

WEIGHTS, POOL = PARTS = ("weights", "kv_cache")
"""vLLM's tags for what sleep gives back."""


class Standby(NamedTuple):
    """The state that engines should be in. The default is to serve."""

    pause: PauseMode | None = None
    given_back: frozenset[str] = frozenset()
    serial: int = 0
    """The higher of two is the later."""

    def check_awake(self) -> None:
        if self.given_back:
            raise UnavailableError(
                "The model is asleep, and serves nothing until wake_up is called"
            )


def parts_at_level(level: int) -> frozenset[str]:
    """vLLM's level 2 drops the weights, for a trainer to send anew. Ours never change."""
    if level not in (0, 1, 2):
        raise RequestError("level is 0 for the pool alone, or 1 or 2 for the weights too", "level")
    return frozenset(PARTS if level else [POOL])


def parts_with_tags(tags: Iterable[str] | str | None) -> frozenset[str]:
    parts = frozenset([tags] if isinstance(tags, str) else tags or PARTS)
    if unknown := parts.difference(PARTS):
        raise RequestError(
            f"The tags are {' and '.join(PARTS)}, not {min(unknown)[:100]!r}", "tags"
        )
    return parts
