"""Adapters as the admin routes show them, and how a search picks among their names."""

import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

from loramux.adapters.files import CONFIG
from loramux.adapters.peft.summary import AdapterSummary
from loramux.adapters.registry.registry import Entry, Registry, Unloaded
from loramux.adapters.sources.parse import is_hub_id
from loramux.adapters.store.manifest import Manifest, Metadata, Revision, Target
from loramux.adapters.store.manifest_files import DamagedManifest
from loramux.adapters.store.store import AdapterStore
from loramux.config import DEFAULT_TENANT, Settings
from loramux.errors import AdapterError, DamagedAdapterError


class SideInfo(BaseModel, frozen=True):
    adapter: str
    weight: float


class AdapterInfo(BaseModel, frozen=True):
    """One name. A split has no version, and nor has a folder that is not yet loaded."""

    name: str
    version: str | None = None
    previous_version: str | None = None
    source: str | None = None
    metadata: Metadata = {}
    split: list[SideInfo] | None = None
    shared: bool = True
    pinned: bool = False
    summary: AdapterSummary | None = None
    resident: dict[str, str] | None = {}
    """For each replica that holds the current version: `pool` or `host`. None for a tenant's own
    adapter: equal files are one version, so it would tell that another tenant is using them."""
    error: str | None = None
    """Why its folder could not be loaded, or what is damaged in the store."""


class AdapterDetails(AdapterInfo, frozen=True):
    previous_split: list[SideInfo] | None = None
    """Where a plain rollback goes, if not to `previous_version`."""
    history: list[Revision] = []
    """Newest first."""


class AdapterList(BaseModel, frozen=True):
    """One page of a listing."""

    object: Literal["list"] = "list"
    data: list[AdapterInfo]
    has_more: bool
    total: int
    """The names that match the search, on all pages."""


class ModelCard(NamedTuple):
    """What `GET /v1/models` tells of one name."""

    name: str
    root: str
    """Its repository on the hub, or else its name. Never a path on the server."""
    created_at: float


def make_base_card(settings: Settings, started_at: float) -> ModelCard:
    model = settings.model
    is_on_hub = is_hub_id(model) and not Path(model).exists()
    return ModelCard(settings.base_name, model if is_on_hub else Path(model).name, started_at)


def make_card(name: str, entry: Entry, registry: Registry) -> ModelCard:
    """A folder that is not yet loaded dates from its config file. This blocks."""
    if isinstance(entry, Manifest):
        is_on_hub = entry.source.startswith("hf://")
        root = entry.source.removeprefix("hf://") if is_on_hub else name
        return ModelCard(name, root, entry.updated_at)
    with suppress(OSError):
        folders = registry.folders(entry.tenant)
        if folders and (source := folders.dirs.find(name)):
            return ModelCard(name, name, (source.folder / CONFIG).stat().st_mtime)
    return ModelCard(name, name, 0)  # damaged, or just removed


def describe_name(name: str, entry: Entry, registry: Registry, store: AdapterStore) -> AdapterInfo:
    """All but `resident`. Damage is told, not raised, so it hides no other name. This blocks."""
    shared, folders = entry.tenant == DEFAULT_TENANT, registry.folders(entry.tenant)
    if isinstance(entry, DamagedManifest):
        return AdapterInfo(name=name, shared=shared, error=entry.message)
    failure = folders.failure(name) if folders else None
    if isinstance(entry, Unloaded):
        return AdapterInfo(name=name, shared=shared, error=failure)
    summary = error = None
    if entry.version:
        try:
            summary = store.get(entry.version).summary
        except (DamagedAdapterError, AdapterError) as damage:
            error = damage.message
        error = error or registry.mender.recent_damage(entry.version)
    return AdapterInfo(
        name=name,
        version=entry.version,
        previous_version=entry.previous if isinstance(entry.previous, str) else None,
        source=entry.source if entry.version else None,
        metadata=entry.revision.metadata if entry.revision else {},
        split=_describe_split(entry.current),
        shared=shared,
        pinned=entry.pinned,
        summary=summary,
        error=error or failure,
    )


def add_details(info: AdapterInfo, manifest: Manifest) -> AdapterDetails:
    previous_split = _describe_split(manifest.previous)
    return AdapterDetails(
        **dict(info), previous_split=previous_split, history=list(manifest.history)
    )


def _describe_split(target: Target | None) -> list[SideInfo] | None:
    if not isinstance(target, tuple):
        return None
    return [SideInfo(adapter=side.adapter, weight=side.weight) for side in target]


def search_names(names: Iterable[str], search: str) -> list[str]:
    """The names that contain `search`, whatever its case, its accents and the spaces around it."""
    wanted = _fold(search).strip()
    return [name for name in names if wanted in _fold(name)]


def _fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    letters = unicodedata.normalize("NFKD", text).casefold()
    unaccented = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return unaccented.replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")
