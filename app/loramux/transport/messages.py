"""What ingresses and replicas say to the router, and what it answers. Everything here pickles.

A request takes a *lease*, which turns a name into a version and keeps that version's files. Each
of its sequences then queues with a *ticket* for a *grant*: the right to run on one replica.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from loramux.adapters.ref import AdapterRef
from loramux.engine.messages import EngineLimits, EngineStatus
from loramux.errors import LoramuxError
from loramux.standby import Standby

SILENCE_LIMIT_S = 15.0
"""An ingress or a replica that has not been heard for this long is taken for dead."""
MAX_OUTAGE_S = 600.0
"""Requests wait this long for the replacement of the router, or of the last replica."""
LONG_POLL_S = 2.0
"""How long a poll waits for news. Its return doubles as the caller's sign of life."""


class Acquire(NamedTuple):
    """Ask for a lease. Answered by `Lease` or `Refusal`."""

    id: str
    tenant: str
    model: str | None
    user_hash: int | None = None
    """Decides its side, if `model` is a split."""


class Quota(NamedTuple):
    """A tenant's limits, and how much of them it was using when a request arrived."""

    max_requests: int | None
    num_requests: int
    tokens_per_minute: int | None = None
    owed_tokens: int = 0


class Lease(NamedTuple):
    """The answer to `Acquire`. An ingress sends it back to tell a restarted router it holds it."""

    id: str
    tenant: str
    name: str | None
    adapter: AdapterRef | None
    max_model_len: int | None
    """The engines' limit on a sequence's tokens. None until a replica has reported."""
    owner: str | None = None
    """Whose name it is."""
    side: str | None = None
    """If the name is a split: the side that answers."""
    quota: Quota | None = None


class Ticket(NamedTuple):
    """Ask for a grant. Answered by `Grant` or `Refusal`."""

    id: str
    tenant: str
    version: str | None
    expected_tokens: int = 1
    """Charged to the tenant's share at once, and corrected by `Release`."""
    prefix_keys: tuple[int, ...] = ()
    """Hashes of ever longer beginnings of the prompt."""
    deadline_s: float | None = None
    admitted: bool = False
    """Another ticket of the same request faces the limits, so this one is never turned away."""
    priority: int = 0
    """Among its tenant's tickets, the lowest goes first."""


class Grant(NamedTuple):
    """The answer to `Ticket`. An ingress sends it back to tell a restarted router it holds it."""

    ticket: Ticket
    replica: str

    @property
    def id(self) -> str:
        return self.ticket.id


class Refusal(NamedTuple):
    id: str
    error: LoramuxError


@dataclass
class Usage:
    """What one attempt at a sequence took."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    first_token_s: float | None = None
    mean_token_gap_s: float | None = None
    replica_lost: bool = False


class Release(NamedTuple):
    """Give back a lease or a grant, or stop waiting for one."""

    id: str
    usage: Usage | None = None
    failed: bool = False
    """Of a lease: its request ended in an error."""


Message = Acquire | Lease | Ticket | Grant | Release
Answer = Lease | Grant | Refusal


@dataclass(frozen=True)
class Report:
    """A replica's state, sent to the router several times a second."""

    limits: EngineLimits
    status: EngineStatus
    num_undelivered: int
    """Requests that are unfinished, plus outputs that no ingress has acknowledged."""
    step_s: float = 0.0
    """How long the step under way has taken so far."""
    standby: Standby = Standby()  # noqa: RUF009 (a tuple)


@dataclass(frozen=True)
class Directive:
    """The router's answer to a report: the state that the replica should bring about."""

    pinned: frozenset[AdapterRef] = field(default_factory=frozenset)
    default_heads: AdapterRef | None = None
    standby: Standby = Standby()  # noqa: RUF009 (a tuple)
    obsolete: frozenset[str] = field(default_factory=frozenset)
    """Versions that it holds and should drop, since no name or request refers to them."""
    num_granted: int = 0
    """Grants given out on this replica, whether or not their requests have reached it."""
    fleet_demand: int = 0
    """Sequences granted or queued in the whole fleet."""


class RouterCalls(Protocol):
    """The methods of `Router` that carry these messages."""

    async def exchange(
        self, ingress: str, messages: list[Message], afresh: bool
    ) -> list[Answer]: ...
    async def has_answers(self, ingress: str) -> bool: ...
    async def report(self, replica: str, report: Report, draining: bool) -> Directive: ...
    async def retire(self, replica: str) -> None: ...
