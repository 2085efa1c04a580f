"""Adapters' files, in and out. The ingress copies, hashes and validates, then tells the router."""

import asyncio
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import IO

from loramux.actor import Actor
from loramux.adapters.files import ADAPTER_FILES
from loramux.adapters.peft.summary import log_warnings
from loramux.adapters.ref import check_new_name
from loramux.adapters.registry.mender import Result, mending
from loramux.adapters.registry.roster import Roster
from loramux.adapters.sources.access import SourcePolicy
from loramux.adapters.sources.source import Source
from loramux.adapters.sources.upload import UploadSource
from loramux.adapters.storage import reporting
from loramux.adapters.store.manifest import Metadata
from loramux.adapters.store.store import AdapterStore
from loramux.adapters.stored_files import local_folder
from loramux.concurrency.tasks import Tasks
from loramux.config import DEFAULT_TENANT, Settings
from loramux.errors import AdapterError, ForbiddenError, UnknownAdapterError, naming_adapter
from loramux.router.listing import AdapterDetails
from loramux.router.router import Router

MAX_PARALLEL_COPIES = 8


class Admin:
    def __init__(
        self, settings: Settings, roster: Roster, store: AdapterStore, router: Router, tasks: Tasks
    ) -> None:
        self._settings, self._roster = settings, roster
        self._store, self._router, self._tasks = store, router, tasks
        # Apart from the default threads, so that slow downloads never hold up tokenising.
        self._copiers = ThreadPoolExecutor(MAX_PARALLEL_COPIES, "admin")
        self._on_demand: dict[tuple[str, str], asyncio.Task[AdapterDetails]] = {}

    async def parse_source(self, actor: Actor, text: str) -> Source:
        """Read a source that came over HTTP. Raises unless `actor` may name it."""
        settings, terms = self._settings, self._roster.terms(actor.acting_as)
        allowed = settings.allowed_sources if self._roster.is_admin(actor.tenant) else []
        policy = SourcePolicy(
            [*terms.adapter_dirs, *settings.adapter_dirs], [*allowed, *terms.allowed_sources]
        )
        return await asyncio.to_thread(policy.parse, text)

    async def compose(self, actor: Actor, parts: Sequence[tuple[str, float]]) -> Source:
        """The weighted sum of adapters that `actor` can see, each `name` or `name@version`."""
        versions = []
        for model, weight in parts:
            _, revision = await self._router.find_revision(actor, model)
            versions.append((revision.version, weight))
        return await asyncio.to_thread(self._store.composition, versions)

    async def add(
        self,
        actor: Actor,
        name: str,
        source: Source,
        pinned: bool | None = None,
        replace: bool = True,
        dry_run: bool = False,
        metadata: Metadata | None = None,
    ) -> AdapterDetails:
        """Register or swap `name` for the whole fleet. A refusal leaves the name as it was."""
        check_new_name(name, self._settings.base_name)
        examine = self._store.check if dry_run else self._store.put
        with naming_adapter(name):  # the parts of a composition are read from the store
            stored = await self._copy(partial(examine, source))
        if dry_run:
            return AdapterDetails(
                name=name,
                version=stored.version,
                source=source.label,
                metadata=metadata or {},
                shared=await self._router.owner_of_new(actor) == DEFAULT_TENANT,
                summary=stored.summary,
            )
        log_warnings(name, stored.summary)
        return await self._router.point(
            actor, name, stored.version, source.label, pinned, replace, metadata
        )

    async def export(self, actor: Actor, model: str) -> tuple[str, IO[bytes]]:
        """A version, and its checked files as a tar archive in a temporary file.

        A tenant gets back only what it sent. It could otherwise read the weights of a shared
        adapter, through a composition or a source of its own.
        """
        owner, revision = await self._router.find_revision(actor, model)
        is_own_upload = owner == actor.tenant and revision.source == UploadSource.label
        if not (is_own_upload or self._roster.is_admin(actor.tenant)):
            raise ForbiddenError("Exporting what you did not upload needs an admin key")
        location = self._store.ref(revision.version).location
        return revision.version, await self._copy(partial(_archive, location))

    async def add_if_unknown(self, actor: Actor, name: str, source: str) -> None:
        """Load on first use. Requests that arrive together share one download."""
        try:
            await self._router.check_exists(actor, name)
        except UnknownAdapterError:
            key = actor.tenant, name
            if key not in self._on_demand:
                self._on_demand[key] = self._tasks.spawn(self._parse_and_add(actor, name, source))
                self._on_demand[key].add_done_callback(lambda _: self._on_demand.pop(key))
            await asyncio.shield(self._on_demand[key])

    async def add_from_hub(self, actor: Actor, hub_id: str) -> bool:
        """Load a repository under its own id. False if `actor` may not name it as a source."""
        try:
            await self.add_if_unknown(actor, hub_id, f"hf://{hub_id}")
        except ForbiddenError:
            return False
        except AdapterError as error:  # to its caller this is still a model that does not exist
            raise UnknownAdapterError(error.message, "model") from None
        return True

    async def _parse_and_add(self, actor: Actor, name: str, source: str) -> AdapterDetails:
        return await self.add(actor, name, await self.parse_source(actor, source))

    async def _copy(self, work: Callable[[], Result]) -> Result:
        loop = asyncio.get_running_loop()
        return await mending(self._router.mend, lambda: loop.run_in_executor(self._copiers, work))


def _archive(location: str) -> IO[bytes]:
    """It is written whole before it is sent, since damage shows only after the last byte."""
    with ExitStack() as on_failure, reporting(tempfile.gettempdir()):
        file = on_failure.enter_context(tempfile.TemporaryFile())
        with local_folder(location) as folder, tarfile.open(fileobj=file, mode="w") as archive:
            for name in filter(lambda name: (folder / name).exists(), ADAPTER_FILES):
                member = tarfile.TarInfo(name)
                member.size = (folder / name).stat().st_size
                with (folder / name).open("rb") as content:
                    archive.addfile(member, content)
        on_failure.pop_all()
    return file
