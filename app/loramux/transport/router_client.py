"""An ingress's connection to the router, whose end of it is `router/sessions.py`.

    async with client.lease(tenant, "sql") as lease:          # the name's version is now fixed
        async with client.grant(ticket, usage) as replica:    # waits in the router's queue
            ...                                               # run the sequence on `replica`

The messages of all requests travel together in batches, one call at a time.
"""

import asyncio
import contextlib
import itertools
import logging
import uuid
from collections.abc import AsyncIterator

from loramux.errors import ModelChangedError, UnavailableError
from loramux.transport.messages import (
    MAX_OUTAGE_S,
    Acquire,
    Answer,
    Grant,
    Lease,
    Message,
    Refusal,
    Release,
    RouterCalls,
    Ticket,
    Usage,
)

RETRY_S = 0.2

_log = logging.getLogger(__name__)


class RouterClient:
    """Works while `run` does.

    A batch is whatever piled up during the last call, so an idle server adds no delay. After any
    failure the client starts afresh by restating all that it holds and awaits. That one rule covers
    a lost message, a lost answer and a restarted router.
    """

    def __init__(self, router: RouterCalls) -> None:
        self._router = router
        self._id = uuid.uuid4().hex[:12]
        self._numbers = itertools.count()
        self._standing: dict[str, Message] = {}  # all that it holds or awaits, by id
        self._unanswered: dict[str, asyncio.Future[Answer]] = {}
        self._unsent: list[Message] = []
        self._wake = asyncio.Event()

    def new_id(self) -> str:
        """An id for a lease or a ticket, unique in the fleet."""
        return f"{self._id}-{next(self._numbers)}"

    @contextlib.asynccontextmanager
    async def lease(
        self, tenant: str, model: str | None, user_hash: int | None = None
    ) -> AsyncIterator[Lease]:
        """Resolve `model` to a version, which stays available until the block ends."""
        question, failed = Acquire(self.new_id(), tenant, model, user_hash), False
        try:
            lease = await self._ask(question)
            assert isinstance(lease, Lease)
            yield lease
        except Exception:
            failed = True
            raise
        finally:
            self._release(Release(question.id, failed=failed))

    @contextlib.asynccontextmanager
    async def grant(self, ticket: Ticket, usage: Usage) -> AsyncIterator[str]:
        """Wait for a grant and give its replica's name. `usage` is reported as it is at the end."""
        try:
            grant = await self._ask(ticket)
            assert isinstance(grant, Grant)
            yield grant.replica
        finally:
            self._release(Release(ticket.id, usage))

    async def run(self) -> None:
        await asyncio.gather(self._exchange(), self._listen())

    async def _ask(self, question: Acquire | Ticket) -> Answer:
        future = self._unanswered[question.id] = asyncio.get_running_loop().create_future()
        self._standing[question.id] = question
        self._unsent.append(question)
        self._wake.set()
        answer: Answer = await future
        if isinstance(answer, Refusal):
            raise answer.error
        return answer

    def _release(self, release: Release) -> None:
        self._unanswered.pop(release.id, None)
        if self._standing.pop(release.id, None):
            self._unsent.append(release)
            self._wake.set()

    async def _exchange(self) -> None:
        loop, afresh = asyncio.get_running_loop(), True
        give_up_at = loop.time() + MAX_OUTAGE_S
        while True:
            if not afresh:  # the last call worked, so an outage would begin now
                give_up_at = loop.time() + MAX_OUTAGE_S
            messages = list(self._standing.values()) if afresh else self._unsent
            self._unsent = []
            self._wake.clear()
            try:
                answers = await self._router.exchange(self._id, messages, afresh)
            except Exception as error:
                if not afresh:
                    _log.warning("Lost the router: %r", error)
                if loop.time() >= give_up_at or isinstance(error, ModelChangedError):
                    refusal = UnavailableError(str(error))
                    for question_id in list(self._unanswered):
                        self._accept(Refusal(question_id, refusal))
                afresh = True
                await asyncio.sleep(RETRY_S)
                continue
            afresh = False
            for answer in answers:
                self._accept(answer)
            await self._wake.wait()

    def _accept(self, answer: Answer) -> None:
        future = self._unanswered.pop(answer.id, None)
        if future is None or future.done():
            return
        if isinstance(answer, Refusal):
            del self._standing[answer.id]
        else:
            self._standing[answer.id] = answer
        future.set_result(answer)

    async def _listen(self) -> None:
        """Start an exchange whenever the router has answers, or does not know this ingress."""
        while True:
            try:
                if await self._router.has_answers(self._id):
                    self._wake.set()
            except UnavailableError:
                self._wake.set()
                await asyncio.sleep(RETRY_S)
