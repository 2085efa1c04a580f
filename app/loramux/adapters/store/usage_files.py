"""Usage in the store, by day, tenant and adapter.

usage/journal/<day>_<writer>_<number>.json    what one ingress has counted since its last entry
usage/days/<day>.json                         the sums, and each writer's last entry that is in them

An ingress writes its entries in order, and after a failure writes the same one again. The router
folds them into the days and then deletes them. Since a day says which entries it holds, none is
counted twice, wherever a writer, the router or a reader is stopped.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import orjson

from loramux.adapters.checksums import Record, strip_checksum
from loramux.adapters.storage import Storage
from loramux.errors import UnavailableError

Counts = tuple[int, int, int, int]
"""Requests; and their prompt, cached and completion tokens."""
Table = dict[str, dict[str, Counts]]
"""By tenant, then adapter."""

_DAY_FILE = re.compile(r"(\d{4}-\d\d-\d\d)\.json")
_ENTRY_FILE = re.compile(r"(\d{4}-\d\d-\d\d)_(\w+)_(\d+)\.json")


class EntryName(NamedTuple):
    day: str
    writer: str
    number: int

    @property
    def path(self) -> str:
        return f"usage/journal/{self.day}_{self.writer}_{self.number}.json"


class _JournalEntry(Record):
    usage: Table


class _Day(Record):
    through: dict[str, int]
    usage: Table


def add_counts(table: Table, tenant: str, by_adapter: dict[str, Counts]) -> None:
    sums = table.setdefault(tenant, {})
    for adapter, new in by_adapter.items():
        old = sums.get(adapter, (0, 0, 0, 0))
        sums[adapter] = old[0] + new[0], old[1] + new[1], old[2] + new[2], old[3] + new[3]


def _day_path(day: str) -> str:
    return f"usage/days/{day}.json"


class UsageFiles:
    """Any process may `write` and `read`. One alone may `fold`."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def write(self, name: EntryName, usage: Table) -> None:
        self._storage.write(name.path, _JournalEntry(usage=usage).to_bytes())

    def read(self, first_day: str, last_day: str) -> Iterator[tuple[str, Table]]:
        """Each day with any usage, in order. Damage is raised, since a sum must not be too low."""
        journal = self._list_journal()
        found = map(_DAY_FILE.fullmatch, self._storage.file_names("usage/days"))
        for day in sorted({*journal, *(match[1] for match in found if match)}):
            if first_day <= day <= last_day:
                folded = None if day in journal else self._read_folded(day)
                yield day, folded or self._add_up(day, journal.get(day, [])).usage

    def fold(self) -> None:
        """A day that cannot be folded keeps its entries, and holds no other day up."""
        failure = None
        for day, names in self._list_journal().items():
            try:
                self._storage.write(_day_path(day), self._add_up(day, names).to_bytes())
            except UnavailableError as error:
                failure = error
                continue
            for name in names:
                self._storage.delete(name.path)
        if failure:
            raise failure

    def _read_folded(self, day: str) -> Table | None:
        """None unless its checksum vouches for it. Its counts stay lists, in half the time."""
        content = strip_checksum(self._storage.read([_day_path(day)])[0] or b"")
        return orjson.loads(content)["usage"] if content else None

    def _add_up(self, day: str, names: list[EntryName]) -> _Day:
        # The day is read last, so that it holds any entry that has been deleted meanwhile.
        contents = self._storage.read([name.path for name in names])
        path = _day_path(day)
        (content,) = self._storage.read([path])
        sums = _Day(through={}, usage={}) if content is None else _Day.from_bytes(content)
        if sums is None:
            raise self._damage(path)
        for name, content in zip(names, contents, strict=True):
            if name.number <= sums.through.get(name.writer, -1):
                continue
            if (entry := _JournalEntry.from_bytes(content)) is None:
                raise self._damage(name.path)
            for tenant, by_adapter in entry.usage.items():
                add_counts(sums.usage, tenant, by_adapter)
            sums.through[name.writer] = name.number
        return sums

    def _list_journal(self) -> dict[str, list[EntryName]]:
        """By day and in order, with no entry missing before a writer's last.

        A listing can miss a file that appears while it runs, and yet show a later one. So a first
        listing sets how far to go, and a second has everything up to there.
        """
        last = {name.writer: name.number for name in self._list_entries()}
        by_day = defaultdict(list)
        for name in self._list_entries() if last else []:
            if name.number <= last.get(name.writer, -1):
                by_day[name.day].append(name)
        return by_day

    def _list_entries(self) -> list[EntryName]:
        found = map(_ENTRY_FILE.fullmatch, self._storage.file_names("usage/journal"))
        names = [EntryName(match[1], match[2], int(match[3])) for match in found if match]
        return sorted(names, key=lambda name: name.number)

    def _damage(self, path: str) -> UnavailableError:
        return UnavailableError(
            f"The store is damaged: {self._storage.root}/{path} has been changed or cut short. "
            "Restore it, or delete it and lose the usage that it held"
        )
