"""Changes to names: who may make each, and what it must not break.

Each is checked and written in one `NameIndex.change`, so no other change comes in between.
"""

from collections.abc import Callable, Sequence

from loramux.actor import Actor
from loramux.adapters.registry.budgets import Budgets
from loramux.adapters.registry.configured import is_configured
from loramux.adapters.registry.history import choose_version
from loramux.adapters.registry.name_index import NameIndex, no_such_name
from loramux.adapters.registry.registry import Registry
from loramux.adapters.registry.roster import Roster
from loramux.adapters.registry.splits import share_out
from loramux.adapters.store.manifest import Manifest, Metadata, Side, Split, Target
from loramux.config import DEFAULT_TENANT, Settings
from loramux.errors import AdapterError, ForbiddenError, LoramuxError, RequestError


class Editor:
    def __init__(
        self,
        settings: Settings,
        roster: Roster,
        names: NameIndex,
        registry: Registry,
        max_pinned_parameters: Callable[[], int | None],
    ) -> None:
        self._settings, self._roster = settings, roster
        self._names, self._registry = names, registry
        self._budgets = Budgets(names, max_pinned_parameters)

    async def point(
        self,
        actor: Actor,
        name: str,
        version: str,
        source: str,
        pinned: bool | None,
        replace: bool,
        metadata: Metadata | None,
    ) -> Manifest:
        self._registry.mender.forget(version)

        def write() -> Manifest:
            owner = self.owner_of_new(actor)
            if self._names.get(owner, name) and not replace:
                raise AdapterError(f"An adapter named {name!r} is already loaded", "name")
            self._check_budgets(actor, name, version, pinned)
            return self._names.point(
                owner,
                name,
                version,
                source=source,
                fingerprint=self._lasting_fingerprint(owner, name),
                pinned=pinned,
                metadata=metadata,
                by=actor,
            )

        try:
            return await self._names.change(write)
        except LoramuxError:
            self._names.disown(version)  # or uploads past a quota would fill the disk
            raise

    async def divide(
        self,
        actor: Actor,
        name: str,
        weights: Sequence[tuple[str, float]],
        pinned: bool | None,
        dry_run: bool,
    ) -> Manifest:
        """Make `name` a split among these models, or change the one that it is."""
        owner = self.owner_of_new(actor)
        sides = [await self._read_side(owner, *each) for each in weights]
        if len({side.identity for side in sides}) < len(sides):
            raise RequestError("Two sides of the split are the same adapter", "split")

        def write() -> Manifest:
            old = self._names.get(owner, name)
            split = share_out(sides, old.split if old else ())
            self._check_split(owner, name, split)
            self._check_budgets(actor, name, split, pinned)
            if dry_run:
                return Manifest(tenant=owner, name=name, current=split, updated_at=0)
            fingerprint = self._lasting_fingerprint(owner, name)
            return self._names.divide(owner, name, split, fingerprint, pinned, actor)

        return await self._names.change(write)

    async def rollback(self, actor: Actor, name: str, digits: str | None) -> Manifest:
        """To the version that begins with `digits`, or else to what the name served before."""
        owner = self._registry.owner(actor)
        self._check_not_shared(actor, name)

        def write() -> Manifest:
            if (old := self._names.find(owner, name)) is None:
                raise no_such_name(name)
            target = old.previous if digits is None else choose_version(old, digits, "version")
            if target is None:
                raise AdapterError(f"The adapter {name!r} has no previous version", "name")
            if not isinstance(target, str):
                self._check_split(owner, name, target)
            self._check_budgets(actor, name, target, None)
            return self._names.restore(old, target, actor)

        return await self._names.change(write)

    async def remove(self, actor: Actor, name: str) -> None:
        owner = self._registry.owner(actor)
        self._check_not_shared(actor, name)

        def write() -> None:
            self._check_unused(owner, name, "removed", lambda side: True)
            self._names.remove(owner, name, actor)

        await self._names.change(write)

    def remove_all(self, owner: str, by: Actor) -> None:
        """Inside `NameIndex.change`. Splits go first, so that a kill leaves none without a side."""
        splits, names = self._names.splits, self.list_owned(owner)
        for name in sorted(names, key=lambda name: (owner, name) not in splits):
            self._names.remove(owner, name, by)

    def list_owned(self, owner: str) -> list[str]:
        return sorted({*self._names.owned_by(owner), *self._names.damaged_names(owner)})

    def owner_of_new(self, actor: Actor) -> str:
        """Refuses an owner whose adapters no key could use."""
        owner = self._registry.owner(actor)
        if owner != DEFAULT_TENANT and self._roster.is_admin(owner):
            message = f"{owner!r} is an admin, whose adapters are the shared ones: name no tenant"
            raise RequestError(message, "tenant")
        if not self._roster.knows(owner):
            raise RequestError(f"The tenant {owner!r} no longer exists", "tenant")
        return owner

    async def _read_side(self, owner: str, adapter: str, weight: float) -> Side:
        if adapter == self._settings.base_name:
            return Side(adapter=adapter, weight=weight, owner=DEFAULT_TENANT, name=None)
        found, version = await self._registry.look_up(owner, adapter)
        return Side(
            adapter=adapter, weight=weight, owner=found.tenant, name=found.name, version=version
        )

    def _check_split(self, owner: str, name: str, split: Split) -> None:
        """A side is never a split, so that a request is divided once and cannot go in circles."""
        self._check_unused(owner, name, "made a split", lambda side: side.version is None)
        for side in split:
            if side.name is None:
                continue
            manifest = self._names.find(side.owner, side.name)
            if manifest is None or (side.version and not self._names.refers_to(side.version)):
                raise AdapterError(f"The side {side.adapter!r} has been removed", "split")
            if side.version is None and (manifest.split or side.identity[:2] == (owner, name)):
                cause = "is a split too" if side.name != name else "is the split itself"
                message = f"The side {side.adapter!r} {cause}. Name a version, as name@version"
                raise AdapterError(message, "split")

    def _check_unused(
        self, owner: str, name: str, change: str, would_break: Callable[[Side], bool]
    ) -> None:
        """Only `owner`'s splits can use its names, unless those are shared, and it is an admin."""
        for key, split in self._names.splits.items():
            uses = (side for side in split if (side.owner, side.name) == (owner, name))
            if key != (owner, name) and any(map(would_break, uses)):
                whose = "" if key[0] == owner else f" of the tenant {key[0]!r}"
                raise AdapterError(
                    f"{name!r} cannot be {change} while it is a side of the split "
                    f"{key[1]!r}{whose}. Change or remove that first",
                    "name",
                )

    def _check_not_shared(self, actor: Actor, name: str) -> None:
        is_own = self._names.exists(self._registry.owner(actor), name)
        if actor.on_behalf_of is None and not is_own and self._names.exists(DEFAULT_TENANT, name):
            raise ForbiddenError(f"{name!r} is a shared adapter: changing it needs an admin key")

    def _check_budgets(self, actor: Actor, name: str, target: Target, pinned: bool | None) -> None:
        if pinned and not self._roster.is_admin(actor.tenant):
            raise ForbiddenError("Pinning takes memory from everybody: it needs an admin key")
        owner, terms = self._registry.owner(actor), self._roster.terms(actor.acting_as)
        self._budgets.check_bytes(owner, name, target, terms.max_adapter_bytes)
        old = self._names.get(owner, name)
        if (old and old.pinned) if pinned is None else pinned:
            self._budgets.check_pins(owner, name, target)

    def _lasting_fingerprint(self, owner: str, name: str) -> str:
        """That of a name in `adapters` is kept, which stops a restart from undoing the change."""
        old = self._names.get(owner, name)
        return old.fingerprint if old and is_configured(old) else ""
