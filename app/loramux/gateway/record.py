"""What is noted of one request while it runs. Usage, its log line and its spans all come from this.

Nothing is noted for each token: the counts are read from the transcripts when they are wanted.
"""

import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from loramux.actor import Actor
from loramux.errors import LoramuxError
from loramux.transport.messages import Lease, Quota

OK, CANCELLED = "ok", "cancelled"


class Charge(NamedTuple):
    """The tokens that a request has been served."""

    prompt: int = 0
    cached: int = 0
    completion: int = 0


class Work(Protocol):
    """The sequences of a request."""

    @property
    def is_complete(self) -> bool: ...
    def count_served_tokens(self) -> Charge: ...


@dataclass(slots=True)
class SequenceAttempt:
    """One try at running one sequence. Its times are those of `time.monotonic`."""

    sequence: int
    queued_at: float
    granted_at: float | None = None
    replica: str | None = None
    first_output_at: float | None = None
    ended_at: float | None = None
    load_s: float = 0.0
    """Of the time from the grant to the first output, how much its adapter took to load."""

    def note_first_output(self, load_s: float) -> None:
        """The engine counts the whole of a load that another request had begun."""
        self.first_output_at = now = time.monotonic()
        self.load_s = min(load_s, now - (self.granted_at or now))


class Timings(NamedTuple):
    queued_s: float
    loading_s: float
    first_token_s: float | None
    total_s: float


@dataclass(slots=True)
class RequestRecord:
    actor: Actor
    model: str | None
    """As it was asked for."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    traceparent: str | None = None
    arrived_at: float = field(default_factory=time.monotonic)
    lease: Lease | None = None
    quota: Quota | None = None
    ready_at: float | None = None
    """When its name had become a version, with the tokenizer loaded."""
    attempts: list[SequenceAttempt] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)
    _ended_with: Charge = field(default_factory=Charge)

    def count_tokens(self) -> Charge:
        counts = [self._ended_with, *(each.count_served_tokens() for each in self.work)]
        return Charge(*map(sum, zip(*counts, strict=True)))

    def let_go(self) -> None:
        """Its work refers to it, and that cycle would keep every transcript until a collection."""
        self._ended_with, self.work = self.count_tokens(), []

    def judge(self, error: BaseException | None) -> str:
        """`OK`, `CANCELLED` or an error's code. A client may hang up on its last token."""
        if isinstance(error, Exception):
            return error.code if isinstance(error, LoramuxError) else LoramuxError.code
        is_complete = all(each.is_complete for each in self.work)
        return OK if is_complete and (self.work or error is None) else CANCELLED

    def find_slowest(self, now: float) -> list[SequenceAttempt]:
        """The attempts of the sequence whose first token came last."""
        by_sequence = defaultdict(list)
        for attempt in self.attempts:
            by_sequence[attempt.sequence].append(attempt)
        return max(by_sequence.values(), key=lambda each: _first_output(each) or now, default=[])

    def measure(self, attempts: list[SequenceAttempt], now: float) -> Timings:
        first_output_at = _first_output(attempts)
        return Timings(
            queued_s=sum((e.granted_at or e.ended_at or now) - e.queued_at for e in attempts),
            loading_s=(self.ready_at or now) - self.arrived_at + sum(e.load_s for e in attempts),
            first_token_s=first_output_at and first_output_at - self.arrived_at,
            total_s=now - self.arrived_at,
        )


def _first_output(attempts: list[SequenceAttempt]) -> float | None:
    return next((each.first_output_at for each in attempts if each.first_output_at), None)
