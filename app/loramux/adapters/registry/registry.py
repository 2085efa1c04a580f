"""Which adapter a tenant means by a name, and who may change which.

A tenant sees its own adapters and the shared ones, its own first. The shared ones belong to the
default tenant, and every admin acts as that owner. No other owner's names are ever looked at, so
another tenant's adapter behaves in every way like one that does not exist.
"""

import logging
from collections.abc import Callable, Collection

from loramux.adapters.ref import AdapterRef
from loramux.adapters.registry.budgets import Budgets
from loramux.adapters.registry.configured import (
    configured_source,
    is_configured,
    register_configured,
)
from loramux.adapters.registry.folders import Folders
from loramux.adapters.registry.mender import Mender
from loramux.adapters.registry.name_index import NameIndex, no_such_name
from loramux.adapters.sources.access import AdapterDirs
from loramux.adapters.sources.source import Source
from loramux.adapters.store.manifests import DamagedManifest, Manifest
from loramux.concurrency.tasks import Tasks
from loramux.config import DEFAULT_TENANT, Settings
from loramux.errors import (
    AdapterError,
    ForbiddenError,
    LoramuxError,
    RequestError,
    UnavailableError,
    UnknownAdapterError,
)

MIN_VERSION_DIGITS = 7
"""`name@version` takes the beginning of a version, as git does."""

Entry = Manifest | DamagedManifest | None
"""What stands behind a name. None is a folder that is not yet loaded."""

_log = logging.getLogger(__name__)


class Registry:
    def __init__(
        self,
        settings: Settings,
        names: NameIndex,
        max_pinned_parameters: Callable[[], int | None],
        tasks: Tasks,
    ) -> None:
        self._names = names
        self._settings = settings
        self._tasks = tasks
        self._budgets = Budgets(names, max_pinned_parameters)
        self.folders = Folders(AdapterDirs(settings.adapter_dirs), names, tasks)
        self.mender = Mender(names, self._source_of, tasks)

    async def start(self, in_use: Collection[str]) -> None:
        await self._names.open()
        await register_configured(self._settings, self._names)
        self._warn_of_orphans()
        self._tasks.spawn(self._names.add_missing_markers())
        self._tasks.spawn(self.folders.watch_forever())
        self._tasks.spawn(self._names.collect_forever(in_use))

    def owner(self, tenant: str, on_behalf_of: str | None = None) -> str:
        """Whose adapters `tenant` works on. An admin may name any owner, even a removed tenant."""
        settings = self._settings
        # In a redeploy an ingress can know a tenant that this router does not. It is no admin.
        if tenant != DEFAULT_TENANT and tenant not in settings.tenants:
            raise UnavailableError("The server is being redeployed with other tenants")
        if on_behalf_of is None:
            return DEFAULT_TENANT if settings.is_admin(tenant) else tenant
        if not settings.is_admin(tenant):
            raise ForbiddenError("Naming a tenant needs an admin key", "tenant")
        if on_behalf_of not in (DEFAULT_TENANT, *settings.tenants, *self._names.owners()):
            message = f"No tenant is named {on_behalf_of[:100]!r}, and no stored adapter is its"
            raise RequestError(message, "tenant")
        return on_behalf_of

    async def resolve(self, tenant: str, model: str) -> tuple[str, AdapterRef]:
        """The name and the version meant by `name`, `base:name` or `name@version`."""
        spelled, has_version, digits = model.partition("@")
        for name in dict.fromkeys([spelled, spelled.removeprefix(f"{self._settings.base_name}:")]):
            if manifest := await self._find(tenant, name):
                version = _choose_version(manifest, digits) if has_version else manifest.version
                return name, self._names.store.ref(version)
        raise UnknownAdapterError(
            f"The model {model!r} does not exist; GET /v1/models lists those that do", "model"
        )

    async def get(self, tenant: str, name: str) -> Manifest:
        if manifest := await self._find(tenant, name):
            return manifest
        raise no_such_name(name)

    def stored(self, owner: str) -> dict[str, Manifest]:
        """The shared names and `owner`'s own, in no order."""
        found = self._names.owned_by(DEFAULT_TENANT) | self._names.owned_by(owner)
        found.pop(self._settings.base_name, None)
        return found

    def visible(self, owner: str) -> dict[str, Entry]:
        """Every name that `owner` can ask for, in order. This blocks."""
        found: dict[str, Entry] = dict.fromkeys(self.folders.dirs.names())
        for each in dict.fromkeys([DEFAULT_TENANT, owner]):
            found |= self._names.owned_by(each) | self._names.damaged_names(each)
        found.pop(self._settings.base_name, None)
        return dict(sorted(found.items()))

    async def point(
        self, tenant: str, name: str, version: str, source: str, pinned: bool | None, replace: bool
    ) -> Manifest:
        owner = self.owner(tenant)
        self.mender.forget(version)

        def write() -> Manifest:
            if pinned and not self._settings.is_admin(tenant):
                raise ForbiddenError("Pinning takes memory from everybody: it needs an admin key")
            old = self._names.get(owner, name)
            if old and not replace:
                raise AdapterError(f"An adapter named {name!r} is already loaded", "name")
            is_pinned = bool(old and old.pinned) if pinned is None else pinned
            self._check_budgets(tenant, name, version, is_pinned)
            # Keeping the fingerprint stops a restart from undoing this swap.
            kept = old.fingerprint if old and is_configured(old) else ""
            return self._names.point(
                owner, name, version, source=source, fingerprint=kept, pinned=pinned
            )

        try:
            return await self._names.change(write)
        except LoramuxError:
            self._names.disown(version)  # or uploads past a quota would fill the disk
            raise

    async def rollback(self, tenant: str, name: str) -> Manifest:
        owner = self.owner(tenant)
        self._check_not_shared(owner, name)

        def write() -> Manifest:
            if (old := self._names.get(owner, name)) and old.previous:
                self._check_budgets(tenant, name, old.previous, old.pinned)
            return self._names.rollback(owner, name)

        return await self._names.change(write)

    async def remove(self, tenant: str, name: str, on_behalf_of: str | None = None) -> None:
        owner = self.owner(tenant, on_behalf_of)
        if on_behalf_of is None:
            self._check_not_shared(owner, name)
        await self._names.change(lambda: self._names.remove(owner, name))

    def _check_not_shared(self, owner: str, name: str) -> None:
        if not self._names.exists(owner, name) and self._names.exists(DEFAULT_TENANT, name):
            raise ForbiddenError(f"{name!r} is a shared adapter: changing it needs an admin key")

    def _check_budgets(self, tenant: str, name: str, version: str, is_pinned: bool) -> None:
        if limits := self._settings.tenants.get(tenant):
            self._budgets.check_bytes(self.owner(tenant), name, version, limits.max_adapter_bytes)
        if is_pinned:
            self._budgets.check_pins(name, version)

    async def _find(self, tenant: str, name: str) -> Manifest | None:
        owner = self.owner(tenant)
        if owner != DEFAULT_TENANT and (own := self._names.find(owner, name)):
            return own
        if self._settings.adapter_dirs:
            await self.folders.use(name)
        return self._names.find(DEFAULT_TENANT, name)

    def _source_of(self, manifest: Manifest) -> Source | None:
        return self.folders.source_of(manifest) or configured_source(self._settings, manifest)

    def _warn_of_orphans(self) -> None:
        """An admin's keys reach the shared adapters, not those it stored before it became one."""
        for owner in self._names.owners():
            if owner != DEFAULT_TENANT and self._settings.is_admin(owner):
                _log.warning(
                    "The tenant %r %s, so no key can use the adapters that it stored (%d). With an "
                    "admin key, `loramux adapters list` and `remove` reach them by `--tenant`",
                    owner,
                    "is now an admin" if owner in self._settings.tenants else "is not configured",
                    len(self._names.owned_by(owner)),
                )


def _choose_version(manifest: Manifest, digits: str) -> str:
    matches = [version for version in manifest.versions if version.startswith(digits)]
    if not matches:
        cause = "is neither the current nor the previous version"
    elif len(digits) < MIN_VERSION_DIGITS or len(matches) > 1:
        cause = f"is too short: give {MIN_VERSION_DIGITS} or more digits, enough to tell a version"
    else:
        return matches[0]
    raise UnknownAdapterError(f"{digits!r} {cause} of {manifest.name!r}", "model")
