"""Whether a request is let in: its tenant's quotas, the length of the queue, and its deadline.

`tokens_per_minute` is a token bucket that holds one minute's tokens. It is kept as one time for
each tenant: when the bucket will be full again.
"""

from collections import Counter, deque
from collections.abc import Callable

from loramux.adapters.registry.roster import Roster
from loramux.config import Settings
from loramux.errors import DeadlineError, OverloadedError
from loramux.router.fair_queue import FairQueue
from loramux.transport.messages import Quota, Ticket

_PACE_SAMPLES = 64


class AdmissionControl:
    """Raises `OverloadedError` or `DeadlineError` for what should be turned away."""

    def __init__(
        self, settings: Settings, roster: Roster, queue: FairQueue, clock: Callable[[], float]
    ) -> None:
        self._settings = settings
        self._roster = roster
        self._queue = queue
        self._clock = clock
        self.num_requests: Counter[str] = Counter()
        """Leases held or being looked up, by tenant."""
        self._repaid_at: dict[str, float] = {}
        """When each tenant's bucket will be full again."""
        self._rates: dict[str, int] = {}  # at which those times were reckoned
        self._finished_at: deque[float] = deque(maxlen=_PACE_SAMPLES)

    def check_request(self, tenant: str) -> None:
        most = self._roster.terms(tenant).max_concurrent_requests
        if most is not None and self.num_requests[tenant] >= most:
            raise OverloadedError(f"You have {most} requests running, which is your limit")

    def describe_quota(self, tenant: str) -> Quota | None:
        terms = self._roster.terms(tenant)
        most, rate = terms.max_concurrent_requests, terms.tokens_per_minute
        if most is None and rate is None:
            return None
        owed_s = max(0.0, self._repaid_at.get(tenant, 0.0) - self._clock())
        return Quota(most, self.num_requests[tenant], rate, round(owed_s * (rate or 0) / 60))

    def admit_ticket(self, ticket: Ticket) -> None:
        """Its expected tokens count as spent until `spend` corrects them."""
        if not ticket.admitted:
            self._check_tokens(ticket.tenant)
            self._check_queue(ticket)
        self.spend(ticket.tenant, ticket.expected_tokens)

    def spend(self, tenant: str, num_tokens: int) -> None:
        rate = self._roster.terms(tenant).tokens_per_minute
        if rate is not None:
            start = max(self._repaid_at.get(tenant, 0.0), self._clock())
            self._repaid_at[tenant] = start + 60 * num_tokens / rate
            self._rates[tenant] = rate

    def adopt_rates(self) -> None:
        """Call this whenever the tenants have changed. A debt stays the same number of tokens."""
        now = self._clock()
        for tenant, old_rate in list(self._rates.items()):
            owed_s = max(0.0, self._repaid_at.pop(tenant) - now)
            del self._rates[tenant]
            self.spend(tenant, round(owed_s * old_rate / 60))

    def note_finished(self) -> None:
        """Time the sequences that end while others wait: that is the pace of the queue."""
        if self._queue:
            self._finished_at.append(self._clock())
        else:
            self._finished_at.clear()

    def _check_tokens(self, tenant: str) -> None:
        # A tenant may run one minute's tokens ahead of its rate.
        excess_s = self._repaid_at.get(tenant, 0.0) - self._clock() - 60
        if excess_s > 0:
            rate = self._roster.terms(tenant).tokens_per_minute
            raise OverloadedError(f"You have used your {rate} tokens a minute", excess_s)

    def _check_queue(self, ticket: Ticket) -> None:
        most = self._settings.max_queued_requests
        if self._queue.count(ticket.tenant) >= most:
            raise OverloadedError(f"The queue is full: {most} of your sequences are waiting")
        if ticket.deadline_s is not None and len(self._finished_at) == _PACE_SAMPLES:
            pace_s = (self._finished_at[-1] - self._finished_at[0]) / _PACE_SAMPLES
            wait_s = pace_s * self._queue.count_ahead(ticket)
            if wait_s > ticket.deadline_s:
                raise DeadlineError(
                    f"The wait for a first token is about {wait_s:.1f} s, past the deadline",
                    "deadline_s",
                )
