"""Which adapter a tenant means by a name. `editor.py` has who may change which.

A tenant sees its own adapters and the shared ones, its own first. The shared ones belong to the
default tenant, and every admin acts as that owner. No other owner's names are ever looked at, so
another tenant's adapter behaves in every way like one that does not exist.
"""

import logging
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from loramux.actor import Actor
from loramux.adapters.ref import AdapterRef
from loramux.adapters.registry.configured import configured_source, register_configured
from loramux.adapters.registry.folders import Folders
from loramux.adapters.registry.history import choose_version
from loramux.adapters.registry.mender import Mender
from loramux.adapters.registry.name_index import NameIndex, no_such_name
from loramux.adapters.registry.roster import Roster
from loramux.adapters.registry.splits import choose_side
from loramux.adapters.sources.access import AdapterDirs
from loramux.adapters.sources.source import Source
from loramux.adapters.store.manifest import Manifest, Revision, Side
from loramux.adapters.store.manifest_files import DamagedManifest
from loramux.concurrency.tasks import Tasks
from loramux.config import DEFAULT_TENANT, Settings
from loramux.errors import (
    AdapterError,
    ForbiddenError,
    RequestError,
    UnavailableError,
    UnknownAdapterError,
)

_log = logging.getLogger(__name__)


class Unloaded(NamedTuple):
    """A folder that no request has named yet."""

    tenant: str


Entry = Manifest | DamagedManifest | Unloaded
"""What stands behind a name."""


class Found(NamedTuple):
    manifest: Manifest
    version: str | None
    """The one that was asked for by `name@version`."""


class Resolved(NamedTuple):
    manifest: Manifest
    adapter: AdapterRef | None
    """None for a split's side that is the base model."""
    side: Side | None = None


class Registry:
    def __init__(self, settings: Settings, roster: Roster, names: NameIndex, tasks: Tasks) -> None:
        self._settings, self._roster, self._names, self._tasks = settings, roster, names, tasks
        self._folders: dict[str, Folders] = {}
        # Storing is copying and hashing, which release the GIL. It has its own threads so that a
        # burst of cold adapters delays no other look-up.
        self._copiers = ThreadPoolExecutor(min(16, os.cpu_count() or 1), "folders")
        self.mender = Mender(names, self._source_of, tasks)

    async def start(self, in_use: Collection[str]) -> None:
        """Once the names and the tenants have been read."""
        await register_configured(self._settings, self._names)
        self._warn_of_orphans()
        self._tasks.spawn(self._names.add_missing_markers())
        self._tasks.spawn(self._names.collect_forever(in_use))

    def follow_folders(self) -> None:
        """Call this whenever the tenants have changed."""
        wanted = {name: terms.adapter_dirs for name, terms in self._roster.tenants.items()}
        wanted[DEFAULT_TENANT] = self._settings.adapter_dirs
        for owner in [*wanted, *self._folders]:
            dirs = AdapterDirs(wanted.get(owner, ()))
            if owner in self._folders:
                self._folders[owner].dirs = dirs
            elif wanted[owner]:
                self._folders[owner] = Folders(owner, dirs, self._names, self._copiers, self._tasks)
                self._tasks.spawn(self._folders[owner].watch_forever())

    def folders(self, owner: str | None) -> Folders | None:
        return None if owner is None else self._folders.get(owner)

    def owner(self, actor: Actor) -> str:
        """Whose adapters `actor` works on. An admin may name any owner, even a removed tenant."""
        roster, named = self._roster, actor.on_behalf_of
        # For a moment an ingress can know a tenant that this router does not. It is no admin.
        if not roster.knows(actor.tenant):
            raise UnavailableError("The server's tenants are being changed")
        if named is None:
            return DEFAULT_TENANT if roster.is_admin(actor.tenant) else actor.tenant
        if not roster.is_admin(actor.tenant):
            raise ForbiddenError("Naming a tenant needs an admin key", "tenant")
        if not roster.knows(named) and named not in self._names.owners():
            message = f"No tenant is named {named[:100]!r}, and no stored adapter is its"
            raise RequestError(message, "tenant")
        return named

    async def look_up(self, owner: str, model: str) -> Found:
        """Read `name`, `base:name` or `name@version`."""
        spelled, has_version, digits = model.partition("@")
        for name in dict.fromkeys([spelled, spelled.removeprefix(f"{self._settings.base_name}:")]):
            if manifest := await self._find(owner, name):
                return Found(manifest, choose_version(manifest, digits) if has_version else None)
        raise UnknownAdapterError(
            f"The model {model!r} does not exist; GET /v1/models lists those that do", "model"
        )

    async def resolve(self, owner: str, model: str, user_hash: int | None) -> Resolved:
        """What answers one request."""
        manifest, version = await self.look_up(owner, model)
        version, side = version or manifest.version, None
        if version is None:
            side = choose_side(manifest.name, manifest.split, user_hash)
            version = side.version or await self._follow(side)
        return Resolved(manifest, self._names.store.ref(version) if version else None, side)

    async def find_revision(self, owner: str, model: str) -> tuple[str, Revision]:
        """For those who want the files of one adapter: whose it is, and which version."""
        manifest, version = await self.look_up(owner, model)
        for revision in manifest.history:
            if revision.version == (version or manifest.version):
                return manifest.tenant, revision
        raise AdapterError(
            f"{manifest.name!r} is a split, and has no files of its own. Name one of its sides, or "
            "a version as name@version",
            "model",
        )

    async def get(self, owner: str, name: str) -> Manifest:
        if manifest := await self._find(owner, name):
            return manifest
        raise no_such_name(name)

    def stored(self, owner: str) -> dict[str, Manifest]:
        """The shared names and `owner`'s own, in no order."""
        found = self._names.owned_by(DEFAULT_TENANT) | self._names.owned_by(owner)
        found.pop(self._settings.base_name, None)
        return found

    def visible(self, owner: str) -> dict[str, Entry]:
        """Every name that `owner` can ask for, in order. This blocks."""
        found: dict[str, Entry] = {}
        for each in dict.fromkeys([DEFAULT_TENANT, owner]):
            if folders := self.folders(each):
                found |= dict.fromkeys(folders.dirs.names(), Unloaded(each))
            found |= self._names.owned_by(each) | self._names.damaged_names(each)
        found.pop(self._settings.base_name, None)
        return dict(sorted(found.items()))

    async def _follow(self, side: Side) -> str | None:
        if side.name is None:
            return None
        manifest = await self._find_own(side.owner, side.name)
        if manifest is None or manifest.version is None:
            raise UnavailableError(f"The side {side.adapter!r} of this split is gone", "model")
        return manifest.version

    async def _find(self, owner: str, name: str) -> Manifest | None:
        own = None if owner == DEFAULT_TENANT else await self._find_own(owner, name)
        return own or await self._find_own(DEFAULT_TENANT, name)

    async def _find_own(self, owner: str, name: str) -> Manifest | None:
        if folders := self.folders(owner):
            await folders.use(name)
        return self._names.find(owner, name)

    def _source_of(self, manifest: Manifest) -> Source | None:
        folders = self.folders(manifest.tenant)
        in_folder = folders.source_of(manifest) if folders else None
        return in_folder or configured_source(self._settings, manifest)

    def _warn_of_orphans(self) -> None:
        """An admin's keys reach the shared adapters, not those it stored before it became one."""
        roster = self._roster
        for owner in self._names.owners():
            if owner != DEFAULT_TENANT and (roster.is_admin(owner) or not roster.knows(owner)):
                _log.warning(
                    "The tenant %r %s, so no key can use the adapters that it stored (%d). With an "
                    "admin key, `loramux adapters list` and `remove` reach them by `--tenant`",
                    owner,
                    "is now an admin" if roster.knows(owner) else "no longer exists",
                    len(self._names.owned_by(owner)),
                )
