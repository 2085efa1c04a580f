"""All that is known of one name: what it serves, what it served before, and its kept versions.

These classes are also the format of the name's file. `manifest_files.py` reads and writes those.
"""

from typing import Literal

from pydantic import BaseModel, JsonValue

from loramux.adapters.checksums import Record

Metadata = dict[str, JsonValue]


class Revision(BaseModel, frozen=True, extra="forbid"):
    """One version in a name's history."""

    version: str
    created_at: float
    source: str = ""
    metadata: Metadata = {}


class Side(BaseModel, frozen=True, extra="forbid"):
    """One of the models among which a split divides its requests."""

    adapter: str
    """As it was written. Replies, metrics and usage call the side by this."""
    weight: float
    owner: str
    name: str | None
    """None for the base model."""
    version: str | None = None
    """None if the side follows its name."""
    buckets: tuple[tuple[int, int], ...] = ()
    """Its users, as ranges from a start up to an end, in the order in which it gained them."""

    @property
    def identity(self) -> tuple[str, str | None, str | None]:
        return self.owner, self.name, self.version


Split = tuple[Side, ...]
Target = str | Split
"""What a name serves: one version, or a split."""


class Manifest(Record):
    format: Literal[2] = 2
    tenant: str
    name: str
    current: Target
    previous: Target | None = None
    """Where a plain rollback goes."""
    history: tuple[Revision, ...] = ()
    """Newest first. It has `current` and `previous`, where those are versions."""
    pinned: bool = False
    fingerprint: str = ""
    """For a name from `adapter_dirs` or `adapters`: the state of its source when it was last read.
    A rollback keeps this, so it lasts until the source changes again."""
    updated_at: float

    @property
    def version(self) -> str | None:
        return self.current if isinstance(self.current, str) else None

    @property
    def split(self) -> Split:
        """Empty unless the name is a split."""
        return () if isinstance(self.current, str) else self.current

    @property
    def revision(self) -> Revision | None:
        return next((each for each in self.history if each.version == self.current), None)

    @property
    def source(self) -> str:
        return self.revision.source if self.revision else ""

    @property
    def versions(self) -> set[str]:
        """All that must stay in the store for this name."""
        kept = {revision.version for revision in self.history}
        return kept | list_versions(self.current) | list_versions(self.previous)


def list_versions(target: Target | None) -> set[str]:
    """A side that follows its name has none of its own."""
    if isinstance(target, str):
        return {target}
    return {side.version for side in target or () if side.version}


class _Format1(Record):
    """It knew two versions of a name, and one time. It is read as it is, until the name changes."""

    format: Literal[1] = 1
    tenant: str
    name: str
    version: str
    previous: str | None = None
    pinned: bool = False
    source: str = ""
    fingerprint: str = ""
    previous_source: str = ""
    updated_at: float

    def upgrade(self) -> Manifest:
        sources = {self.version: self.source, self.previous: self.previous_source}
        history = tuple(
            Revision(version=version, created_at=self.updated_at, source=source)
            for version, source in sources.items()
            if version
        )
        return Manifest(
            tenant=self.tenant,
            name=self.name,
            current=self.version,
            previous=self.previous,
            history=history,
            pinned=self.pinned,
            fingerprint=self.fingerprint,
            updated_at=self.updated_at,
        )


def parse_manifest(content: bytes | None) -> Manifest | None:
    """Of either format. None if the file is missing or damaged."""
    if manifest := Manifest.from_bytes(content):
        return manifest
    old = _Format1.from_bytes(content)
    return old.upgrade() if old else None
