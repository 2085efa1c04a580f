"""What an engine needs from the devices under it.

`distributed/shard_group.py` is the real thing. Tests and simulations put shards that only keep
books, or only take time, under the same engine.
"""

from collections.abc import Callable
from typing import Protocol

from loramux.engine.messages import EngineLimits
from loramux.engine.scheduling.adapter_manager import Loader
from loramux.engine.scheduling.plan import Guidance, StepPlan, StepResult
from loramux.engine.scheduling.scheduler import SchedulerLimits
from loramux.models.description import ModelDescription


class Shards(Loader, Protocol):
    """All the shards of one replica, as one. A step is `forward`, then `sample`."""

    description: ModelDescription
    limits: EngineLimits
    scheduler_limits: SchedulerLimits
    is_asynchronous: bool
    """Whether they work on a step while the caller goes on, as a GPU does."""
    num_graph_steps: int

    def forward(self, plan: StepPlan) -> None:
        """Start running the model on a plan's tokens."""

    def sample(self, guidance: Guidance) -> Callable[[], StepResult]:
        """Start choosing tokens. Call the result to wait for them."""

    def give_back(self, parts: frozenset[str]) -> None:
        """Free the memory of some of `standby.PARTS`. The pool's contents are lost."""

    def take_back(self, parts: frozenset[str], is_whole: bool) -> None:
        """Undo that, or raise `UnavailableError`. With `is_whole`, no other part is missing."""

    def idle(self) -> None:
        """Let a moment pass: every request is waiting for its adapter or its grammar."""

    def close(self) -> None: ...
