"""The router's interface: every method that an ingress or a replica calls on it.

It joins the adapter registry to the other files of this folder. Only the registry is stored: after
a restart, the ingresses restate their requests and the replicas report again.
"""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from loramux.adapters.registry.name_index import NameIndex
from loramux.adapters.registry.registry import Entry, Registry
from loramux.concurrency.tasks import Tasks
from loramux.config import Settings
from loramux.errors import DamagedAdapterError, UnavailableError
from loramux.router.fleet import Fleet
from loramux.router.listing import (
    AdapterInfo,
    AdapterList,
    ModelCard,
    describe_name,
    make_base_card,
    make_card,
    search_names,
)
from loramux.router.metrics import Metrics
from loramux.router.policy import AffinityPolicy
from loramux.router.sessions import Sessions
from loramux.transport.messages import MAX_OUTAGE_S, Answer, Directive, Message, Report

TICK_S = 1.0


class Router:
    """Every public method is a coroutine, because its callers are in other processes."""

    def __init__(self, settings: Settings, names: NameIndex) -> None:
        clock = time.monotonic
        weights = {name: tenant.weight for name, tenant in settings.tenants.items()}
        self._settings, self._names = settings, names
        self._tasks = Tasks()
        self._started_at = time.time()
        self._policy = AffinityPolicy(settings.max_sequences, weights)
        self._fleet = Fleet(self._policy, clock)
        self._registry = Registry(settings, names, self._max_pinned_parameters, self._tasks)
        self._metrics = Metrics(settings, self._fleet, self._policy.queue, names)
        self._sessions = Sessions(
            settings, self._registry, self._policy, self._fleet, self._metrics, self._tasks, clock
        )

    async def start(self) -> None:
        await self._registry.start(in_use=self._sessions.leased_versions)
        self._tasks.spawn(self._tick_forever())

    async def stop(self) -> None:
        self._tasks.cancel()
        await self._names.close()

    async def drain(self) -> None:
        """Refuse new requests, and return when the last running one has ended."""
        self._sessions.closed = True
        while self._sessions.admission.num_requests.total():
            await asyncio.sleep(TICK_S / 10)

    # Called by ingresses, for requests.

    async def exchange(self, ingress: str, messages: list[Message], afresh: bool) -> list[Answer]:
        """Take a batch of messages and return the answers that are ready, old ones included."""
        return await self._sessions.exchange(ingress, messages, afresh)

    async def has_answers(self, ingress: str) -> bool:
        """A long poll: returns when an `exchange` would bring something."""
        return await self._sessions.has_answers(ingress)

    async def suspend(self, replica: str) -> None:
        self._fleet.suspend(replica)

    async def mend(self, damage: DamagedAdapterError) -> bool:
        """Whether a version that could not be read has now been stored afresh."""
        return await self._registry.mender.mend(damage)

    # Called by replicas.

    async def retire(self, replica: str) -> None:
        self._fleet.remove(replica)

    async def report(self, replica: str, report: Report, draining: bool) -> Directive:
        self._fleet.hear(replica, report, draining)
        self._sessions.dispatch()
        resident = report.status.pool_versions | report.status.host_versions
        leased = self._sessions.leased_versions
        return Directive(
            pinned=frozenset(map(self._names.store.ref, self._names.pinned.values())),
            obsolete=frozenset(
                each for each in resident if not self._names.refers_to(each) and each not in leased
            ),
            num_granted=self._policy.replica(replica).num_granted,
            fleet_demand=len(self._policy.grants) + len(self._policy.queue),
        )

    # Called by ingresses, for the admin routes.

    async def point(
        self,
        tenant: str,
        name: str,
        version: str,
        source: str,
        pinned: bool | None = None,
        replace: bool = True,
    ) -> AdapterInfo:
        """Move `name` to a version that is already in the store."""
        manifest = await self._registry.point(tenant, name, version, source, pinned, replace)
        return await self._describe(name, manifest)

    async def rollback(self, tenant: str, name: str) -> AdapterInfo:
        return await self._describe(name, await self._registry.rollback(tenant, name))

    async def remove(self, tenant: str, name: str, on_behalf_of: str | None = None) -> None:
        await self._registry.remove(tenant, name, on_behalf_of)

    async def resolve(self, tenant: str, model: str) -> str:
        """The version that `model` means now. Unlike a lease, this does not hold it."""
        _, adapter = await self._registry.resolve(tenant, model)
        return adapter.version

    async def describe(self, tenant: str, name: str) -> AdapterInfo:
        return await self._describe(name, await self._registry.get(tenant, name))

    async def list_models(
        self, tenant: str, only: str | None = None
    ) -> tuple[list[ModelCard], int | None]:
        """The base and the tenant's adapters, or `only` that one; and the context's length."""
        settings, registry = self._settings, self._registry
        entries: Mapping[str, Entry] = {}
        if only is None:
            entries = await asyncio.to_thread(registry.visible, registry.owner(tenant))
        elif only != settings.base_name:
            name, _ = await registry.resolve(tenant, only)
            entries = {only: await registry.get(tenant, name)}

        def make_cards() -> list[ModelCard]:
            base = make_base_card(settings, self._started_at)
            cards = [make_card(name, entry, registry) for name, entry in entries.items()]
            return [base, *cards] if only in (None, base.name) else cards

        limits = self._fleet.limits
        return await asyncio.to_thread(make_cards), limits.max_model_len if limits else None

    async def list_sources(self, tenant: str, limit: int) -> dict[str, str]:
        """The first stored names, each with its source. Unlike a listing, this reads no file."""
        stored = self._registry.stored(self._registry.owner(tenant))
        return {name: stored[name].source for name in sorted(stored)[:limit]}

    async def list_adapters(
        self, tenant: str, search: str, after: str, limit: int, on_behalf_of: str | None = None
    ) -> AdapterList:
        """One page of the names that contain `search`, in order."""
        owner = self._registry.owner(tenant, on_behalf_of)
        visible = await asyncio.to_thread(self._registry.visible, owner)
        found = await asyncio.to_thread(search_names, visible, search)
        names = [name for name in found if name > after]
        page = await asyncio.gather(
            *(self._describe(name, visible[name]) for name in names[:limit])
        )
        return AdapterList(data=page, has_more=len(names) > limit, total=len(found))

    async def check_serving(self) -> None:
        """Raise unless a new request would be served."""
        if self._sessions.closed:
            raise UnavailableError("The server is shutting down")
        if not self._fleet.is_serving:
            raise UnavailableError("No engine replica is running")

    async def status(self) -> dict[str, Any]:
        replicas = self._fleet.describe()
        return {
            "model": self._settings.base_name,
            "serving": self._fleet.is_serving and not self._sessions.closed,
            "num_adapters": len(self._names),
            "num_requests": self._sessions.admission.num_requests.total(),
            "num_queued": len(self._policy.queue),
            "tokens_per_s": round(sum(replica["tokens_per_s"] for replica in replicas), 1),
            "replicas": replicas,
            "tenants": {
                tenant: {
                    "num_requests": self._sessions.admission.num_requests[tenant],
                    "num_queued": self._policy.queue.count(tenant),
                }
                for tenant in self._settings.tenants
            },
        }

    async def metrics(self) -> bytes:
        return self._metrics.render()

    def _max_pinned_parameters(self) -> int | None:
        """What half of a replica's pool holds; None until a replica has reported."""
        if (limits := self._fleet.limits) is None:
            return None
        pool_bytes = limits.num_pages * limits.page_bytes * self._settings.tensor_parallel
        return pool_bytes // 2 // (4 if limits.dtype == "float32" else 2)

    async def _describe(self, name: str, entry: Entry) -> AdapterInfo:
        info = await asyncio.to_thread(
            describe_name, name, entry, self._registry, self._names.store
        )
        resident = self._fleet.residency(info.version) if info.version else {}
        return info.model_copy(update={"resident": resident if info.shared else None})

    async def _tick_forever(self) -> None:
        served_at = time.monotonic()
        while True:
            await asyncio.sleep(TICK_S)
            self._fleet.drop_silent()
            self._sessions.drop_silent()
            self._sessions.dispatch()
            if self._fleet.is_serving:
                served_at = time.monotonic()
            elif time.monotonic() - served_at > MAX_OUTAGE_S:
                self._sessions.refuse_queued(UnavailableError("No engine replica is running"))
