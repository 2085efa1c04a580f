"""Load balancing with adapter affinity: which replica each sequence goes to.

A sequence goes to the replica with the lowest score. The score is the number of sequences that the
replica has been granted, plus a cost for each thing that it lacks: the adapter in its batch, in its
GPU pool or in its host memory, and the prompt's beginning in its prefix cache.

There is no clock, network or tensor here, so benchmarks/routing_simulation.py runs this very code.
"""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from loramux.router.fair_queue import FairQueue
from loramux.transport.messages import Grant, Ticket

# The costs, as fractions of `spare_grants`: the sequences that a replica takes beyond a full batch.
# The worst case (new in the batch, read from the store, no prefix cached) adds up to 1. So a
# replica with room in its batch always beats one that can take no more, and affinity never leaves a
# GPU idle while requests wait.
NEW_IN_BATCH_COST = 0.35
"""Every step reads each adapter in the batch once, however many sequences share it."""
UPLOAD_COST = 0.15
"""The adapter is in the replica's host memory, and must be copied to its pool."""
READ_COST = 0.45
"""The adapter must first be read from the store."""
PREFIX_MISS_COST = 0.2

MAX_REMEMBERED_PREFIXES = 4096


@dataclass
class ReplicaLoad:
    """What the policy knows of one replica."""

    name: str
    accepting: bool = False
    num_granted: int = 0
    granted_versions: Counter[str | None] = field(default_factory=Counter)
    pool_versions: set[str] = field(default_factory=set)
    host_versions: Set[str] = frozenset()
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)
    """The keys of the prompts that went there last, which it probably still has cached."""
    last_load: int = 0
    """Orders the replicas by when each was last sent an adapter that it lacked."""


class AffinityPolicy:
    """Sends each sequence where its adapter already is, unless that replica is too much busier.

    A hot adapter spreads because its replica fills up. It shrinks back because a sequence costs
    least where most others share its adapter.
    """

    def __init__(self, max_sequences: int, weights: Mapping[str, float]) -> None:
        # Grants beyond the batch: these sequences wait in the engine, so that a place that comes
        # free is filled on the next step and not after a round trip through the router.
        self.spare_grants = max(1, max_sequences // 4)
        self.grants_per_replica = max_sequences + self.spare_grants
        self.queue = FairQueue(weights, max_turn=max_sequences)
        self.replicas: dict[str, ReplicaLoad] = {}
        self.grants: dict[str, Grant] = {}
        self._loads = itertools.count(1)

    def replica(self, name: str) -> ReplicaLoad:
        """The entry for `name`. A new one accepts nothing until told to."""
        if name not in self.replicas:
            self.replicas[name] = ReplicaLoad(name)
        return self.replicas[name]

    def dispatch(self) -> list[Grant]:
        """Answer as many waiting tickets as the replicas have room for."""
        accepting = [replica for replica in self.replicas.values() if replica.accepting]
        num_free = sum(max(0, self.grants_per_replica - each.num_granted) for each in accepting)
        waiting_for_their_replica: set[str] = set()
        grants: list[Grant] = []
        while len(grants) < num_free:
            for ticket in self.queue.candidates():
                if ticket.id not in waiting_for_their_replica:
                    replica = self.choose(ticket, accepting)
                    if replica.num_granted < self.grants_per_replica:
                        break
                    waiting_for_their_replica.add(ticket.id)
            else:
                break
            self.queue.take(ticket)
            grants.append(Grant(ticket, replica.name))
            self.occupy(grants[-1])
        return grants

    def choose(self, ticket: Ticket, replicas: list[ReplicaLoad]) -> ReplicaLoad:
        """The best replica for `ticket`, which may be a full one that is worth waiting for."""
        # A tie goes to the replica that has gone longest without loading an adapter. Otherwise a
        # quiet fleet would load every adapter into the first replica.
        spare = self.spare_grants
        return min(replicas, key=lambda r: (r.num_granted + spare * _cost(ticket, r), r.last_load))

    def occupy(self, grant: Grant) -> None:
        ticket, replica = grant.ticket, self.replica(grant.replica)
        self.grants[ticket.id] = grant
        replica.num_granted += 1
        replica.granted_versions[ticket.version] += 1
        if ticket.version is not None and ticket.version not in replica.pool_versions:
            replica.pool_versions.add(ticket.version)  # as its next report will say
            replica.last_load = next(self._loads)
        for key in ticket.prefix_keys:
            replica.prefixes[key] = None
            replica.prefixes.move_to_end(key)
        while len(replica.prefixes) > MAX_REMEMBERED_PREFIXES:
            replica.prefixes.popitem(last=False)

    def release(self, ticket_id: str, used_tokens: int | None = None) -> Grant | None:
        """Forget a ticket, waiting or granted. Returns the grant that it had."""
        self.queue.discard(ticket_id)
        grant = self.grants.pop(ticket_id, None)
        if grant is None:
            return None
        ticket, replica = grant.ticket, self.replicas[grant.replica]
        replica.num_granted -= 1
        replica.granted_versions[ticket.version] -= 1
        if not replica.granted_versions[ticket.version]:
            del replica.granted_versions[ticket.version]
        if used_tokens is not None:
            self.queue.charge(ticket.tenant, used_tokens - ticket.expected_tokens)
        return grant


def _cost(ticket: Ticket, replica: ReplicaLoad) -> float:
    cost = 0.0
    if (version := ticket.version) is not None:
        num_sharing = replica.granted_versions.get(version, 0)
        cost += NEW_IN_BATCH_COST / (1 + num_sharing)
        if not num_sharing and version not in replica.pool_versions:
            cost += UPLOAD_COST if version in replica.host_versions else READ_COST
    if keys := ticket.prefix_keys:
        cost += PREFIX_MISS_COST * sum(key not in replica.prefixes for key in keys) / len(keys)
    return cost
