"""Follows each request through the router. The other end is `transport/router_client.py`.

A session is all that one ingress holds (leases and grants) or waits for. A request's messages are:

    Acquire -> Lease     its adapter's name becomes a version, which is kept until the release
    Ticket  -> Grant     one of its sequences queues, and is given a replica
    Release              either is given back

A `Refusal` may come in place of an answer. If an ingress falls silent, its session is released.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from loramux.actor import Actor
from loramux.adapters.registry.registry import Registry
from loramux.adapters.registry.roster import Roster
from loramux.concurrency.tasks import Tasks
from loramux.config import Settings
from loramux.errors import LoramuxError, UnavailableError
from loramux.router.admission import AdmissionControl
from loramux.router.fleet import Fleet
from loramux.router.metrics import Metrics
from loramux.router.policy import AffinityPolicy
from loramux.transport.messages import (
    LONG_POLL_S,
    SILENCE_LIMIT_S,
    Acquire,
    Answer,
    Grant,
    Lease,
    Message,
    Refusal,
    Release,
    Ticket,
    Usage,
)


@dataclass
class _Session:
    heard_at: float
    holdings: dict[str, Acquire | Lease | Ticket] = field(default_factory=dict)
    answers: list[Answer] = field(default_factory=list)
    answered: asyncio.Event = field(default_factory=asyncio.Event)

    def answer(self, answer: Answer) -> None:
        self.answers.append(answer)
        self.answered.set()


class Sessions:
    def __init__(
        self,
        settings: Settings,
        roster: Roster,
        registry: Registry,
        policy: AffinityPolicy,
        fleet: Fleet,
        metrics: Metrics,
        tasks: Tasks,
        clock: Callable[[], float],
    ) -> None:
        self.leased_versions: Counter[str] = Counter()
        self.closed = False
        """Set when the server begins to stop: running requests go on, new ones are refused."""
        self.admission = AdmissionControl(settings, roster, policy.queue, clock)
        self._settings, self._registry, self._policy = settings, registry, policy
        self._fleet, self._metrics, self._tasks, self._clock = fleet, metrics, tasks, clock
        self._sessions: dict[str, _Session] = {}
        self._queued: dict[str, tuple[_Session, float]] = {}  # whose ticket, and since when

    async def exchange(self, ingress: str, messages: list[Message], afresh: bool) -> list[Answer]:
        """With `afresh`, `messages` restate all that the ingress holds, and replace its session."""
        if afresh:
            self._drop(ingress)
            self._sessions[ingress] = _Session(self._clock())
        session = self._session(ingress)
        for message in messages:
            try:
                self._receive(session, message)
            except LoramuxError as error:
                self._refuse(session, message.id, error)
        self.dispatch()
        await asyncio.sleep(0)  # lets look-ups that need no I/O finish in time for this reply
        answers, session.answers = session.answers, []
        return answers

    async def has_answers(self, ingress: str) -> bool:
        session = self._session(ingress)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LONG_POLL_S):
                while True:
                    await session.answered.wait()
                    session.answered.clear()
                    await asyncio.sleep(0)  # an exchange under way may carry the answers off first
                    if session.answers:
                        break
        return bool(session.answers)

    def dispatch(self) -> None:
        for grant in self._policy.dispatch():
            session, queued_at = self._queued.pop(grant.id)
            self._metrics.queue_time.observe(self._clock() - queued_at)
            session.answer(grant)

    def drop_silent(self) -> None:
        for ingress, session in list(self._sessions.items()):
            if self._clock() - session.heard_at > SILENCE_LIMIT_S:
                self._drop(ingress)

    def refuse_queued(self, error: LoramuxError) -> None:
        for ticket_id, (session, _) in list(self._queued.items()):
            self._refuse(session, ticket_id, error)

    def _session(self, ingress: str) -> _Session:
        if ingress not in self._sessions:
            raise UnavailableError("The router does not know this ingress")
        self._sessions[ingress].heard_at = self._clock()
        return self._sessions[ingress]

    def _receive(self, session: _Session, message: Message) -> None:
        match message:
            case Acquire():
                if self.closed:
                    raise UnavailableError("The server is shutting down")
                self.admission.check_request(message.tenant)
                self._hold(session, message)
                self._tasks.spawn(self._look_up(session, message))
            case Lease():
                self._hold(session, message)
            case Ticket():
                self._fleet.standby.check_awake()
                self.admission.admit_ticket(message)
                session.holdings[message.id] = message
                self._queued[message.id] = session, self._clock()
                self._policy.queue.add(message)
            case Grant(ticket):
                self.admission.spend(ticket.tenant, ticket.expected_tokens)
                self._policy.queue.charge(ticket.tenant, ticket.expected_tokens)
                session.holdings[ticket.id] = ticket
                self._policy.occupy(message)
            case Release():
                if isinstance(lease := session.holdings.get(message.id), Lease):
                    self._metrics.count_side(lease, message.failed)
                self._release(session, message.id, message.usage)

    async def _look_up(self, session: _Session, question: Acquire) -> None:
        try:
            lease = await self._make_lease(question)
        except Exception as error:  # whatever it is, the request must end
            known = error if isinstance(error, LoramuxError) else LoramuxError(repr(error))
            self._refuse(session, question.id, known)
            return
        if question.id in session.holdings:
            self._release(session, question.id)
            self._hold(session, lease)
            session.answer(lease)

    async def _make_lease(self, question: Acquire) -> Lease:
        max_model_len = self._fleet.limits.max_model_len if self._fleet.limits else None
        quota = self.admission.describe_quota(question.tenant)
        lease = Lease(question.id, question.tenant, None, None, max_model_len, quota=quota)
        if question.model is None or question.model == self._settings.base_name:
            return lease
        owner = self._registry.owner(Actor(question.tenant))
        named, adapter, side = await self._registry.resolve(
            owner, question.model, question.user_hash
        )
        return lease._replace(
            name=named.name,
            adapter=adapter,
            owner=named.tenant,
            side=side.adapter if side else None,
        )

    def _hold(self, session: _Session, holding: Acquire | Lease) -> None:
        session.holdings[holding.id] = holding
        self.admission.num_requests[holding.tenant] += 1
        if isinstance(holding, Lease) and holding.adapter:
            self.leased_versions[holding.adapter.version] += 1

    def _refuse(self, session: _Session, holding_id: str, error: LoramuxError) -> None:
        self._release(session, holding_id)
        self._metrics.refusals.labels(error.code).inc()
        session.answer(Refusal(holding_id, error))

    def _release(self, session: _Session, holding_id: str, usage: Usage | None = None) -> None:
        holding = session.holdings.pop(holding_id, None)
        if isinstance(holding, Ticket):
            self._release_ticket(holding, usage or Usage())
        elif holding:
            self.admission.num_requests[holding.tenant] -= 1
            if isinstance(holding, Lease) and holding.adapter:
                self.leased_versions[holding.adapter.version] -= 1
                if not self.leased_versions[holding.adapter.version]:
                    del self.leased_versions[holding.adapter.version]

    def _release_ticket(self, ticket: Ticket, usage: Usage) -> None:
        used_tokens = usage.prompt_tokens + usage.generated_tokens
        self._queued.pop(ticket.id, None)
        self.admission.spend(ticket.tenant, used_tokens - ticket.expected_tokens)
        if grant := self._policy.release(ticket.id, used_tokens):
            self.admission.note_finished()
            self._metrics.record(ticket.tenant, usage)
            if usage.replica_lost:
                self._fleet.suspend(grant.replica)

    def _drop(self, ingress: str) -> None:
        if session := self._sessions.pop(ingress, None):
            for holding_id in list(session.holdings):
                self._release(session, holding_id)
