"""The router's interface: every method that an ingress or a replica calls on it.

It joins the adapter registry to the other files of this folder. Requests are not stored: after
a restart, the ingresses restate their requests and the replicas report again.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

from loramux.actor import Actor
from loramux.adapters.registry.editor import Editor
from loramux.adapters.registry.name_index import NameIndex
from loramux.adapters.registry.registry import Entry, Registry
from loramux.adapters.registry.roster import Edition, Roster
from loramux.adapters.store.manifest import Manifest, Metadata, Revision
from loramux.concurrency.tasks import Tasks
from loramux.config import DEFAULT_HEADS, DEFAULT_TENANT, Settings, TenantTerms
from loramux.errors import DamagedAdapterError, UnavailableError
from loramux.router.fleet import Fleet
from loramux.router.listing import (
    AdapterDetails,
    AdapterInfo,
    AdapterList,
    ModelCard,
    add_details,
    describe_name,
    make_base_card,
    make_card,
    search_names,
)
from loramux.router.metrics import Metrics
from loramux.router.policy import AffinityPolicy
from loramux.router.sessions import Sessions
from loramux.router.tenants import DeletedTenant, NewKey, TenantInfo, Tenants
from loramux.router.upkeep import Upkeep
from loramux.standby import Standby
from loramux.transport.messages import MAX_OUTAGE_S, Answer, Directive, Message, Report

TICK_S = 1.0


class Router:
    """Every public method is a coroutine, because its callers are in other processes."""

    def __init__(self, settings: Settings, names: NameIndex) -> None:
        clock = time.monotonic
        self._settings, self._names = settings, names
        self._roster = roster = Roster(settings)
        self._weights: dict[str, float] = {}
        self._tasks = Tasks()
        self._upkeep = Upkeep(settings, names.store)
        self._started_at = time.time()
        self._policy = AffinityPolicy(settings.max_sequences, self._weights)
        self._fleet = Fleet(self._policy, clock)
        self._registry = registry = Registry(settings, roster, names, self._tasks)
        self._editor = Editor(settings, roster, names, registry, self._max_pinned_parameters)
        self._tenants = Tenants(settings, roster, names, self._editor, self._follow_tenants)
        self._metrics = Metrics(settings, self._fleet, self._policy.queue, names)
        self._sessions = Sessions(
            settings, roster, registry, self._policy, self._fleet, self._metrics, self._tasks, clock
        )

    async def start(self) -> None:
        await self._names.open()
        await self._tenants.load()
        self._follow_tenants()
        await self._registry.start(in_use=self._sessions.leased_versions)
        self._tasks.spawn(self._tick_forever())
        self._tasks.spawn(self._upkeep.run_forever())

    async def stop(self) -> None:
        self._tasks.cancel()
        await self._upkeep.close()
        await self._names.close()

    async def drain(self) -> None:
        """Refuse new requests, and return when the last running one has ended."""
        self._sessions.closed = True
        self._fleet.change_standby({"pause": None})
        while self._sessions.admission.num_requests.total():
            await asyncio.sleep(TICK_S / 10)

    # Called by ingresses, for requests.

    async def exchange(self, ingress: str, messages: list[Message], afresh: bool) -> list[Answer]:
        """Take a batch of messages and return the answers that are ready, old ones included."""
        return await self._sessions.exchange(ingress, messages, afresh)

    async def has_answers(self, ingress: str) -> bool:
        """A long poll: returns when an `exchange` would bring something."""
        return await self._sessions.has_answers(ingress)

    async def roster_after(self, edition_id: str) -> Edition | None:
        """None if that edition of the stored tenants is still the latest."""
        return None if self._roster.edition.id == edition_id else self._roster.edition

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
        pinned = set[str]().union(*self._names.pinned.values())
        heads = self._names.get(DEFAULT_TENANT, DEFAULT_HEADS) if self._settings.medusa else None
        return Directive(
            standby=self._fleet.standby,
            default_heads=self._names.store.ref(heads.version) if heads and heads.version else None,
            pinned=frozenset(map(self._names.store.ref, pinned)),
            obsolete=frozenset(
                each for each in resident if not self._names.refers_to(each) and each not in leased
            ),
            num_granted=self._policy.replica(replica).num_granted,
            fleet_demand=len(self._policy.grants) + len(self._policy.queue),
        )

    # Called by ingresses, for the admin routes.

    async def point(
        self,
        actor: Actor,
        name: str,
        version: str,
        source: str,
        pinned: bool | None = None,
        replace: bool = True,
        metadata: Metadata | None = None,
    ) -> AdapterDetails:
        """Move `name` to a version that is already in the store."""
        change = self._editor.point(actor, name, version, source, pinned, replace, metadata)
        return await self._detail(await change)

    async def divide(
        self,
        actor: Actor,
        name: str,
        weights: Sequence[tuple[str, float]],
        pinned: bool | None = None,
        dry_run: bool = False,
    ) -> AdapterDetails:
        return await self._detail(await self._editor.divide(actor, name, weights, pinned, dry_run))

    async def rollback(self, actor: Actor, name: str, version: str | None = None) -> AdapterDetails:
        return await self._detail(await self._editor.rollback(actor, name, version))

    async def remove(self, actor: Actor, name: str) -> None:
        await self._editor.remove(actor, name)

    async def owner_of_new(self, actor: Actor) -> str:
        """Whose an adapter would be that `actor` adds. Raises if it may add none."""
        return self._editor.owner_of_new(actor)

    async def check_exists(self, actor: Actor, model: str) -> None:
        await self._registry.look_up(self._registry.owner(actor), model)

    async def find_revision(self, actor: Actor, model: str) -> tuple[str, Revision]:
        """The owner of `model`, and the version that it means now. No lease holds that."""
        return await self._registry.find_revision(self._registry.owner(actor), model)

    async def describe(self, actor: Actor, name: str) -> AdapterDetails:
        return await self._detail(await self._registry.get(self._registry.owner(actor), name))

    async def list_models(
        self, tenant: str, only: str | None = None
    ) -> tuple[list[ModelCard], int | None]:
        """The base and the tenant's adapters, or `only` that one; and the context's length."""
        settings, registry = self._settings, self._registry
        owner = registry.owner(Actor(tenant))
        entries: Mapping[str, Entry] = {}
        if only is None:
            entries = await asyncio.to_thread(registry.visible, owner)
        elif only != settings.base_name:
            entries = {only: (await registry.look_up(owner, only)).manifest}

        def make_cards() -> list[ModelCard]:
            base = make_base_card(settings, self._started_at)
            cards = [make_card(name, entry, registry) for name, entry in entries.items()]
            return [base, *cards] if only in (None, base.name) else cards

        limits = self._fleet.limits
        return await asyncio.to_thread(make_cards), limits.max_model_len if limits else None

    async def list_sources(self, actor: Actor, limit: int) -> dict[str, str]:
        """The first stored names, each with its source. Unlike a listing, this reads no file."""
        stored = self._registry.stored(self._registry.owner(actor))
        return {name: stored[name].source for name in sorted(stored)[:limit]}

    async def list_adapters(self, actor: Actor, search: str, after: str, limit: int) -> AdapterList:
        """One page of the names that contain `search`, in order."""
        owner = self._registry.owner(actor)
        visible = await asyncio.to_thread(self._registry.visible, owner)
        found = await asyncio.to_thread(search_names, visible, search)
        names = [name for name in found if name > after]
        page = await asyncio.gather(
            *(self._describe(name, visible[name]) for name in names[:limit])
        )
        return AdapterList(data=page, has_more=len(names) > limit, total=len(found))

    async def list_tenants(self) -> list[TenantInfo]:
        return await asyncio.to_thread(self._tenants.describe_all)

    async def describe_tenant(self, name: str) -> TenantInfo:
        return self._tenants.describe(name)

    async def put_tenant(self, actor: Actor, name: str, terms: TenantTerms) -> TenantInfo:
        return await self._tenants.put(actor, name, terms)

    async def delete_tenant(self, actor: Actor, name: str, with_adapters: bool) -> DeletedTenant:
        return await self._tenants.delete(actor, name, with_adapters)

    async def add_key(self, actor: Actor, name: str, label: str) -> NewKey:
        return await self._tenants.add_key(actor, name, label)

    async def revoke_key(self, actor: Actor, name: str, key_id: str) -> None:
        await self._tenants.revoke_key(actor, name, key_id)

    async def standby(self) -> Standby:
        return self._fleet.standby

    async def change_standby(self, changes: Mapping[str, Any]) -> Standby:
        """Set some of its fields. Each replica follows at its next report."""
        return self._fleet.change_standby(changes)

    async def list_replicas(self) -> list[str]:
        return list(self._fleet.live_reports)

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
            "paused": self._fleet.standby.pause is not None,
            "sleeping": bool(self._fleet.standby.given_back),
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
                for tenant in self._roster.tenants
            },
        }

    async def metrics(self) -> bytes:
        return self._metrics.render()

    def _follow_tenants(self) -> None:
        self._weights |= {name: terms.weight for name, terms in self._roster.tenants.items()}
        self._sessions.admission.adopt_rates()
        self._registry.follow_folders()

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

    async def _detail(self, manifest: Manifest) -> AdapterDetails:
        return add_details(await self._describe(manifest.name, manifest), manifest)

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
