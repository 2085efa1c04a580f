"""How a manifest follows from the one before. Nothing here reads or writes a file."""

import time
from collections.abc import Collection

from loramux.adapters.store.manifest import Manifest, Metadata, Revision, Target, list_versions
from loramux.errors import UnknownAdapterError

MIN_VERSION_DIGITS = 7
"""`name@version` takes the beginning of a version, as git does."""


def move(old: Manifest | None, owner: str, name: str, target: Target) -> Manifest:
    """What the name leaves becomes its previous target."""
    if old is None:
        return Manifest(tenant=owner, name=name, current=target, updated_at=time.time())
    previous = old.previous if target == old.current else old.current
    changes = {"current": target, "previous": previous, "updated_at": time.time()}
    return old.model_copy(update=changes)


def add_revision(
    manifest: Manifest, version: str, source: str, metadata: Metadata | None
) -> Manifest:
    """A version that comes again is the newest once more. It keeps its metadata, if given none."""
    if metadata is None:
        metadata = next((each.metadata for each in manifest.history if each.version == version), {})
    newest = Revision(
        version=version, created_at=manifest.updated_at, source=source, metadata=metadata
    )
    others = (each for each in manifest.history if each.version != version)
    return manifest.model_copy(update={"history": (newest, *others)})


def forget_current(manifest: Manifest) -> Manifest:
    """As if the current version had never come. For a manifest that is about to `move`."""
    history = tuple(each for each in manifest.history if each.version != manifest.current)
    changes = {"current": manifest.previous, "previous": None, "history": history}
    return manifest.model_copy(update=changes)


def trim(manifest: Manifest, keep_versions: int, in_splits: Collection[str]) -> Manifest:
    """The current and the previous version count towards the limit. Those of splits are extra."""
    kept = {each for each in (manifest.current, manifest.previous) if isinstance(each, str)}
    for revision in manifest.history:
        if len(kept) < keep_versions:
            kept.add(revision.version)
    kept |= {*in_splits, *list_versions(manifest.current), *list_versions(manifest.previous)}
    history = tuple(each for each in manifest.history if each.version in kept)
    return manifest.model_copy(update={"history": history})


def choose_version(manifest: Manifest, digits: str, param: str = "model") -> str:
    matches = [each.version for each in manifest.history if each.version.startswith(digits)]
    if not matches:
        cause = "is not a kept version"
    elif len(digits) < MIN_VERSION_DIGITS or len(matches) > 1:
        cause = f"is too short: give {MIN_VERSION_DIGITS} or more digits, enough to tell a version"
    else:
        return matches[0]
    raise UnknownAdapterError(f"{digits[:100]!r} {cause} of {manifest.name!r}", param)
