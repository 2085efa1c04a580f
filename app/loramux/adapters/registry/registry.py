"""Which adapter a tenant means by a name, and who may change which.

A tenant sees its own adapters and the shared ones, its own first. The shared ones belong to the
default tenant, and every admin acts as that owner. No other owner's names are ever looked at, so
another tenant's adapter behaves in every way like one that does not exist.
"""

import asyncio
import logging
from collections.abc import Callable, Collection

from loramux.adapters.ref import AdapterRef, check_name
from loramux.adapters.registry.folders import Folders
from loramux.adapters.registry.name_index import NameIndex
from loramux.adapters.sources.access import AdapterDirs
from loramux.adapters.sources.parse import parse_source
from loramux.adapters.store.manifests import Manifest
from loramux.concurrency.tasks import Tasks
from loramux.config import DEFAULT_TENANT, Settings
from loramux.errors import (
    AdapterError,
    ForbiddenError,
    LoramuxError,
    TooLargeError,
    UnavailableError,
    UnknownAdapterError,
)

_CONFIGURED = "configured:"  # begins the fingerprint of a name from the `adapters` setting

_log = logging.getLogger(__name__)


def check_new_name(settings: Settings, name: str) -> None:
    check_name(name)
    if name == settings.base_name:
        raise AdapterError(f"{name!r} is the name of the base model", "name")


class Registry:
    def __init__(
        self,
        settings: Settings,
        names: NameIndex,
        max_pinned_parameters: Callable[[], int | None],
        tasks: Tasks,
    ) -> None:
        self._max_pinned_parameters = max_pinned_parameters
        self._names = names
        self._settings = settings
        self._store = names.store
        self._tasks = tasks
        self._folders = Folders(AdapterDirs(settings.adapter_dirs), names, tasks)

    async def start(self, in_use: Collection[str]) -> None:
        await self._names.load()
        configured = self._settings.adapters.items()
        await asyncio.gather(*(self._configure(name, source) for name, source in configured))
        self._tasks.spawn(self._folders.watch_forever())
        self._tasks.spawn(self._names.collect_forever(in_use))

    async def resolve(self, tenant: str, model: str) -> tuple[str, AdapterRef]:
        """The name and the version meant by `name`, `base:name` or `name@version`."""
        spelled, _, version = model.partition("@")
        for name in dict.fromkeys([spelled, spelled.removeprefix(f"{self._settings.base_name}:")]):
            if manifest := await self._find(tenant, name):
                if "@" not in model:
                    return name, self._store.ref(manifest.version)
                if version in (manifest.version, manifest.previous):
                    return name, self._store.ref(version)
                raise UnknownAdapterError(
                    f"{version!r} is neither the current nor the previous version of {name!r}",
                    "model",
                )
        raise UnknownAdapterError(
            f"The model {model!r} does not exist; GET /v1/models lists those that do", "model"
        )

    async def get(self, tenant: str, name: str) -> Manifest:
        if manifest := await self._find(tenant, name):
            return manifest
        raise UnknownAdapterError(f"No adapter is named {name!r}", "name")

    def visible(self, tenant: str) -> dict[str, Manifest | None]:
        """Every name that `tenant` can use; None for a folder not yet loaded. This blocks."""
        found: dict[str, Manifest | None] = dict.fromkeys(self._folders.dirs.names())
        for owner in dict.fromkeys([DEFAULT_TENANT, self._owner(tenant)]):
            found.update((each.name, each) for each in self._names.owned_by(owner))
        found.pop(self._settings.base_name, None)
        return dict(sorted(found.items()))

    def folder_failure(self, name: str) -> str | None:
        return self._folders.failure(name)

    async def point(
        self, tenant: str, name: str, version: str, source: str, pinned: bool | None, replace: bool
    ) -> Manifest:
        owner = self._owner(tenant)

        def write() -> Manifest:
            if pinned and not self._settings.is_admin(tenant):
                raise ForbiddenError("Pinning takes memory from everybody: it needs an admin key")
            old = self._names.get(owner, name)
            if old and not replace:
                raise AdapterError(f"An adapter named {name!r} is already loaded", "name")
            self._check_bytes(tenant, name, version)
            if pinned or (pinned is None and old and old.pinned):
                self._check_pins(name, version)
            # Keeping the mark stops a restart from undoing this swap.
            kept = old.fingerprint if old and old.fingerprint.startswith(_CONFIGURED) else ""
            return self._store.names.point(
                owner, name, version, source=source, fingerprint=kept, pinned=pinned
            )

        try:
            return await self._names.change(owner, name, write)
        except LoramuxError:
            self._names.disown(version)  # or uploads past a quota would fill the disk
            raise

    async def rollback(self, tenant: str, name: str) -> Manifest:
        owner = self._owner_who_may_change(tenant, name)

        def write() -> Manifest:
            if (old := self._names.get(owner, name)) and old.previous:
                self._check_bytes(tenant, name, old.previous)
                if old.pinned:
                    self._check_pins(name, old.previous)
            return self._store.names.rollback(owner, name)

        return await self._names.change(owner, name, write)

    async def remove(self, tenant: str, name: str) -> Manifest:
        owner = self._owner_who_may_change(tenant, name)
        return await self._names.change(owner, name, lambda: self._store.names.remove(owner, name))

    def _owner(self, tenant: str) -> str:
        # In a redeploy an ingress can know a tenant that this router does not. It is no admin.
        if tenant != DEFAULT_TENANT and tenant not in self._settings.tenants:
            raise UnavailableError("The server is being redeployed with other tenants")
        return DEFAULT_TENANT if self._settings.is_admin(tenant) else tenant

    def _owner_who_may_change(self, tenant: str, name: str) -> str:
        owner = self._owner(tenant)
        if self._names.get(owner, name):
            return owner
        if self._names.get(DEFAULT_TENANT, name):
            raise ForbiddenError(f"{name!r} is a shared adapter: changing it needs an admin key")
        raise UnknownAdapterError(f"No adapter is named {name!r}", "name")

    async def _find(self, tenant: str, name: str) -> Manifest | None:
        owner = self._owner(tenant)
        if owner != DEFAULT_TENANT and (own := self._names.get(owner, name)):
            return own
        if self._settings.adapter_dirs:
            await self._folders.use(name)
        return self._names.get(DEFAULT_TENANT, name)

    def _check_bytes(self, tenant: str, name: str, version: str) -> None:
        limits = self._settings.tenants.get(tenant)
        if limits is None or limits.max_adapter_bytes is None:
            return
        owned = self._names.owned_by(self._owner(tenant))
        versions = {version, *(each.version for each in owned if each.name != name)}
        total = sum(self._store.get(each).summary.file_bytes for each in versions)
        if total > limits.max_adapter_bytes:
            raise TooLargeError(
                f"Your adapters would take {total} bytes, and your limit is "
                f"{limits.max_adapter_bytes}"
            )

    def _check_pins(self, name: str, version: str) -> None:
        """Engines honour pins up to half of their pool, and silently drop the rest."""
        if (max_parameters := self._max_pinned_parameters()) is None:
            return
        versions = {version, *(v for (_, other), v in self._names.pinned.items() if other != name)}
        total = sum(self._store.get(each).summary.num_parameters for each in versions)
        if total > max_parameters:
            raise AdapterError(
                f"Pinned adapters would hold {total} parameters, and half of the pool has room for "
                f"{max_parameters}; unpin another, or raise pool_bytes",
                "pinned",
            )

    async def _configure(self, name: str, source: str) -> None:
        """Register one entry of the `adapters` setting, unless it is as at the last start."""
        old = self._names.get(DEFAULT_TENANT, name)
        mark = f"{_CONFIGURED}{source}@"
        try:
            check_new_name(self._settings, name)
            stored = await asyncio.to_thread(lambda: self._store.put(parse_source(source)))
        except LoramuxError as error:
            if old is None or not old.fingerprint.startswith(mark):
                raise AdapterError(f"Adapter {name!r}: {error.message}") from None
            _log.warning("Adapter %r: %s. Its stored version goes on serving.", name, error)
            return
        version, fingerprint = stored.version, mark + stored.version
        if old is None or old.fingerprint != fingerprint:
            await self._names.change(
                DEFAULT_TENANT,
                name,
                lambda: self._store.names.point(
                    DEFAULT_TENANT, name, version, source=source, fingerprint=fingerprint
                ),
            )
