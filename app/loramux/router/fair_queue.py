"""Weighted fair queueing of the sequences that wait for room on a replica.

Each waiting sequence is a ticket. The tenant that has had the fewest tokens for its weight goes
first; within a tenant the lowest priority; within that the adapters take turns; within an adapter
the oldest ticket goes first.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice

from loramux.transport.messages import Ticket

LOOKAHEAD_GROUPS = 64
"""How many of a tenant's adapters may be passed over in search of one whose replica has room."""


@dataclass
class _AdapterTickets:
    """One tenant's tickets for one version, oldest first."""

    tickets: OrderedDict[str, Ticket] = field(default_factory=OrderedDict)
    left_in_turn: int = 0
    """How many more may leave before the tenant's next adapter has its turn."""


@dataclass
class _Tenant:
    groups: dict[int, OrderedDict[str | None, _AdapterTickets]] = field(default_factory=dict)
    """By priority, and then by version."""
    num_tickets: int = 0
    service: float = 0.0
    """Tokens received, divided by the weight. The tenant with the least goes next."""


class FairQueue:
    """Tenants get tokens in proportion to their weights, and a tenant's adapters take turns.

    A turn covers the tickets that an adapter had waiting when the turn began, up to `max_turn`. So
    one adapter's requests leave together, yet a flood holds the others up for one turn only.
    """

    def __init__(self, weights: Mapping[str, float], max_turn: int) -> None:
        self._weights = weights  # its owner may change it
        self._max_turn = max_turn
        self._tenants: dict[str, _Tenant] = {}
        self._waiting: dict[str, _Tenant] = {}
        self._tickets: dict[str, Ticket] = {}
        self._last_service = 0.0  # the least of any waiting tenant, when a ticket last left

    def __len__(self) -> int:
        return len(self._tickets)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._tickets.values())

    def add(self, ticket: Ticket) -> None:
        tenant = self._tenant(ticket.tenant)
        if ticket.tenant not in self._waiting:
            # A tenant that was idle starts level with the others. If it kept its low count, it
            # would shut them all out until it had caught up.
            tenant.service = max(tenant.service, self._last_service)
            self._waiting[ticket.tenant] = tenant
        groups = tenant.groups.setdefault(ticket.priority, OrderedDict())
        group = groups.setdefault(ticket.version, _AdapterTickets())
        group.tickets[ticket.id] = self._tickets[ticket.id] = ticket
        tenant.num_tickets += 1

    def discard(self, ticket_id: str) -> None:
        ticket = self._tickets.pop(ticket_id, None)
        if ticket is None:
            return
        tenant = self._waiting[ticket.tenant]
        groups = tenant.groups[ticket.priority]
        del groups[ticket.version].tickets[ticket_id]
        tenant.num_tickets -= 1
        if not groups[ticket.version].tickets:
            del groups[ticket.version]
        if not groups:
            del tenant.groups[ticket.priority]
        if not tenant.groups:
            del self._waiting[ticket.tenant]

    def candidates(self) -> Iterator[Ticket]:
        """The oldest ticket of each adapter, in the order in which they should go."""
        for tenant in sorted(self._waiting.values(), key=lambda tenant: tenant.service):
            levels = (tenant.groups[priority].values() for priority in sorted(tenant.groups))
            for group in islice(chain.from_iterable(levels), LOOKAHEAD_GROUPS):
                yield next(iter(group.tickets.values()))

    def take(self, ticket: Ticket) -> None:
        """Remove a candidate that has got its grant, and charge its tenant."""
        self._last_service = min(tenant.service for tenant in self._waiting.values())
        tenant = self._waiting[ticket.tenant]
        groups = tenant.groups[ticket.priority]
        group = groups[ticket.version]
        group.left_in_turn = (group.left_in_turn or min(len(group.tickets), self._max_turn)) - 1
        if group.left_in_turn == 0:
            groups.move_to_end(ticket.version)
        self.charge(ticket.tenant, ticket.expected_tokens)
        self.discard(ticket.id)

    def charge(self, tenant_name: str, num_tokens: int) -> None:
        self._tenant(tenant_name).service += num_tokens / self._weights.get(tenant_name, 1.0)

    def count(self, tenant_name: str) -> int:
        return self._tenant(tenant_name).num_tickets

    def count_ahead(self, ticket: Ticket) -> int:
        """How many of its own tenant's tickets would go before `ticket`, were it added now."""
        return sum(
            len(group.tickets)
            if version == ticket.version or priority < ticket.priority
            else min(len(group.tickets), self._max_turn)
            for priority, groups in self._tenant(ticket.tenant).groups.items()
            if priority <= ticket.priority
            for version, group in groups.items()
        )

    def _tenant(self, name: str) -> _Tenant:
        if name not in self._tenants:
            self._tenants[name] = _Tenant()
        return self._tenants[name]
