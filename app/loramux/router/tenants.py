"""Creates, changes and deletes tenants and their keys. Each ingress checks that an admin asks."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel

from loramux.actor import Actor
from loramux.adapters.registry.editor import Editor
from loramux.adapters.registry.name_index import NameIndex, Result
from loramux.adapters.registry.roster import Edition, Roster
from loramux.adapters.sources.access import check_grantable, check_privacy
from loramux.adapters.store.tenant_files import StoredKey, StoredTenant
from loramux.config import DEFAULT_TENANT, Settings, TenantTerms
from loramux.errors import NotFoundError, RequestError, SettingsError

MAX_NAME_LENGTH = 128
MAX_KEYS = 1000
"""Of one tenant. Every ingress holds them all."""


class KeyInfo(BaseModel, frozen=True):
    id: str
    label: str
    created_at: float


class NewKey(KeyInfo, frozen=True):
    key: str


class TenantInfo(TenantTerms):
    name: str
    configured: bool
    """It comes from the settings, where alone its terms and the keys there can be changed."""
    keys: list[KeyInfo]
    """Those made through the API."""
    num_adapters: int


class DeletedTenant(BaseModel, frozen=True):
    name: str
    deleted: Literal[True] = True
    kept_adapters: list[str]
    """No key can use them until a tenant has this name again."""
    deleted_adapters: list[str]


class Tenants:
    """Changes run on the thread that changes names, so a deleted tenant gains no adapter."""

    def __init__(
        self,
        settings: Settings,
        roster: Roster,
        names: NameIndex,
        editor: Editor,
        on_change: Callable[[], None],
    ) -> None:
        self._settings, self._roster, self._names = settings, roster, names
        self._editor, self._on_change = editor, on_change
        self._files, self._audit = names.store.tenants, names.store.audit

    async def load(self) -> None:
        stored = await self._names.change(self._files.read_all)
        self._roster.adopt(Edition.of({each.name: each for each in stored}))
        if self._roster.tenants and not self._settings.tenants:
            raise SettingsError(
                "The store has tenants, but the settings have none, so the server would let "
                f"anyone in. Configure an admin, or delete {self._files.folder}",
                "tenants",
            )
        for name, terms in self._roster.tenants.items():  # the settings may have changed
            check_privacy(name, terms, self._settings)

    def describe_all(self) -> list[TenantInfo]:
        return [self._describe(*each) for each in sorted(self._roster.tenants.items())]

    def describe(self, name: str) -> TenantInfo:
        return self._describe(name, self._find(name))

    def _describe(self, name: str, terms: TenantTerms) -> TenantInfo:
        return TenantInfo(
            **terms.model_dump(include=set(TenantTerms.model_fields)),
            name=name,
            configured=name in self._settings.tenants,
            keys=[KeyInfo(**key.model_dump()) for key in self._stored(name).keys],
            num_adapters=len(self._editor.list_owned(name)),
        )

    async def put(self, actor: Actor, name: str, terms: TenantTerms) -> TenantInfo:
        """Create a tenant, or replace its terms. Its keys stay."""
        self._check_changeable(name)
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
            raise RequestError(
                f"A tenant's name is 1 to {MAX_NAME_LENGTH} printable characters, with no space "
                "at either end",
                "name",
            )

        def write() -> TenantInfo:
            check_grantable(name, terms, self._settings)
            old = self._roster.tenants.get(name)
            # The keys of a tenant that has left the settings must not come back to life.
            new = StoredTenant(name=name, terms=terms, keys=self._stored(name).keys if old else ())
            before, after = old and old.model_dump(mode="json"), terms.model_dump(mode="json")
            self._write(actor, "tenant.put", new, before=before, after=after)
            return self.describe(name)

        return await self._change_terms(write)

    async def delete(self, actor: Actor, name: str, with_adapters: bool) -> DeletedTenant:
        self._check_changeable(name)

        def write() -> DeletedTenant:
            self._find(name)
            owned = self._editor.list_owned(name)
            if with_adapters:  # first, so that after a kill the same request finishes the job
                self._editor.remove_all(name, actor)
            with self._audit.recording(actor, "tenant.delete", tenant=name):
                self._files.delete(name)
            stored = self._roster.edition.stored
            self._roster.adopt(Edition.of({key: stored[key] for key in stored if key != name}))
            kept, deleted = ([], owned) if with_adapters else (owned, [])
            return DeletedTenant(name=name, kept_adapters=kept, deleted_adapters=deleted)

        return await self._change_terms(write)

    async def add_key(self, actor: Actor, name: str, label: str) -> NewKey:
        secret = f"sk-{secrets.token_hex(32)}"
        key = StoredKey(
            id=f"key-{secrets.token_hex(6)}",
            sha256=hashlib.sha256(secret.encode()).hexdigest(),
            label=label,
            created_at=time.time(),
        )

        def write() -> None:
            self._find(name)
            old = self._stored(name)
            if len(old.keys) >= MAX_KEYS:
                raise RequestError(f"{name!r} has {MAX_KEYS} keys, which is the limit")
            new = old.model_copy(update={"keys": (*old.keys, key)})
            self._write(actor, "key.create", new, id=key.id, label=label)

        await self._names.change(write)
        return NewKey(**key.model_dump(), key=secret)

    async def revoke_key(self, actor: Actor, name: str, key_id: str) -> None:
        def write() -> None:
            self._find(name)
            old = self._stored(name)
            others = tuple(key for key in old.keys if key.id != key_id)
            if len(others) == len(old.keys):  # not quoted, in case it is the key itself
                raise NotFoundError(f"The tenant {name!r} has no key with that id", "id")
            self._write(actor, "key.revoke", old.model_copy(update={"keys": others}), id=key_id)

        await self._names.change(write)

    async def _change_terms(self, write: Callable[[], Result]) -> Result:
        """A change outlives a caller that leaves, and so must what follows from it."""
        change = asyncio.ensure_future(self._names.change(write))
        change.add_done_callback(lambda _: self._on_change())
        return await asyncio.shield(change)

    def _find(self, name: str) -> TenantTerms:
        if terms := self._roster.tenants.get(name):
            return terms
        raise NotFoundError(f"No tenant is named {name[:MAX_NAME_LENGTH]!r}", "name")

    def _stored(self, name: str) -> StoredTenant:
        return self._roster.edition.stored.get(name) or StoredTenant(name=name)

    def _check_changeable(self, name: str) -> None:
        if not self._settings.tenants:
            raise RequestError(
                "This server has no API keys, so anyone is an admin. Configure one tenant with "
                "`admin: true`; the others can then be made here"
            )
        if name in self._settings.tenants:
            raise RequestError(f"The tenant {name!r} is in the settings: change it there", "name")
        if name == DEFAULT_TENANT:
            raise RequestError(f"The name {name!r} is for the owner of the shared adapters", "name")

    def _write(self, actor: Actor, action: str, tenant: StoredTenant, **details: object) -> None:
        with self._audit.recording(actor, action, tenant=tenant.name, **details):
            self._files.write(tenant)
        self._roster.adopt(Edition.of(self._roster.edition.stored | {tenant.name: tenant}))
