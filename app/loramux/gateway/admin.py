"""Adding adapters. The ingress copies, hashes and validates; only then is the router told."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from loramux.adapters.peft.summary import log_warnings
from loramux.adapters.ref import check_new_name
from loramux.adapters.registry.mender import mending
from loramux.adapters.sources.access import SourcePolicy
from loramux.adapters.sources.source import Source
from loramux.adapters.store.store import AdapterStore
from loramux.concurrency.tasks import Tasks
from loramux.config import Settings
from loramux.errors import AdapterError, ForbiddenError, UnknownAdapterError, naming_adapter
from loramux.router.listing import AdapterInfo
from loramux.router.router import Router

MAX_PARALLEL_COPIES = 8


class Admin:
    def __init__(
        self, settings: Settings, store: AdapterStore, router: Router, tasks: Tasks
    ) -> None:
        self._settings, self._store, self._router, self._tasks = settings, store, router, tasks
        # Apart from the default threads, so that slow downloads never hold up tokenising.
        self._copiers = ThreadPoolExecutor(MAX_PARALLEL_COPIES, "admin")
        self._on_demand: dict[tuple[str, str], asyncio.Task[AdapterInfo]] = {}

    async def parse_source(self, tenant: str, text: str) -> Source:
        """Read a source that came over HTTP. Raises unless this tenant may name it."""
        settings = self._settings
        allowed = list(settings.allowed_sources) if settings.is_admin(tenant) else []
        if tenant in settings.tenants:
            allowed += settings.tenants[tenant].allowed_sources
        return await asyncio.to_thread(SourcePolicy(settings.adapter_dirs, allowed).parse, text)

    async def compose(self, tenant: str, parts: Sequence[tuple[str, float]]) -> Source:
        """The weighted sum of adapters that this tenant can see, each `name` or `name@version`."""
        versions = [(await self._router.resolve(tenant, model), weight) for model, weight in parts]
        return await asyncio.to_thread(self._store.composition, versions)

    async def add(
        self,
        tenant: str,
        name: str,
        source: Source,
        pinned: bool | None = None,
        replace: bool = True,
        dry_run: bool = False,
    ) -> AdapterInfo:
        """Register or swap `name` for the whole fleet. A refusal leaves the name as it was."""
        check_new_name(name, self._settings.base_name)
        examine = self._store.check if dry_run else self._store.put
        loop = asyncio.get_running_loop()
        with naming_adapter(name):
            stored = await mending(  # the parts of a composition are read from the store
                self._router.mend, lambda: loop.run_in_executor(self._copiers, examine, source)
            )
        if dry_run:
            return AdapterInfo(
                name=name,
                version=stored.version,
                source=source.label,
                shared=self._settings.is_admin(tenant),
                summary=stored.summary,
            )
        log_warnings(name, stored.summary)
        return await self._router.point(tenant, name, stored.version, source.label, pinned, replace)

    async def add_if_unknown(self, tenant: str, name: str, source: str) -> None:
        """Load on first use. Requests that arrive together share one download."""
        try:
            await self._router.resolve(tenant, name)
        except UnknownAdapterError:
            key = tenant, name
            if key not in self._on_demand:
                self._on_demand[key] = self._tasks.spawn(self._parse_and_add(tenant, name, source))
                self._on_demand[key].add_done_callback(lambda _: self._on_demand.pop(key))
            await asyncio.shield(self._on_demand[key])

    async def add_from_hub(self, tenant: str, hub_id: str) -> bool:
        """Load a repository under its own id. False if this tenant may not name it as a source."""
        try:
            await self.add_if_unknown(tenant, hub_id, f"hf://{hub_id}")
        except ForbiddenError:
            return False
        except AdapterError as error:  # to its caller this is still a model that does not exist
            raise UnknownAdapterError(error.message, "model") from None
        return True

    async def _parse_and_add(self, tenant: str, name: str, source: str) -> AdapterInfo:
        return await self.add(tenant, name, await self.parse_source(tenant, source))
