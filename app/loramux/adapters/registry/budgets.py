"""The two limits on adding an adapter: a tenant's `max_adapter_bytes`, and the room for pins."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from loramux.adapters.peft.summary import AdapterSummary
from loramux.adapters.registry.name_index import NameIndex
from loramux.adapters.store.manifest import Target, list_versions
from loramux.errors import AdapterError, DamagedAdapterError, TooLargeError

_MOST_SUMMARIES = 2**14


class Budgets:
    """Each check is for `name` moving to `target`, and runs inside `NameIndex.change`."""

    def __init__(self, names: NameIndex, max_pinned_parameters: Callable[[], int | None]) -> None:
        self._names = names
        self._max_pinned_parameters = max_pinned_parameters
        self._get_version = lru_cache(_MOST_SUMMARIES)(names.store.get)

    def check_bytes(self, owner: str, name: str, target: Target, max_bytes: int | None) -> None:
        if max_bytes is None:
            return
        versions = list_versions(target).union(
            *(
                list_versions(each.current)
                for each in self._names.owned_by(owner).values()
                if each.name != name
            )
        )
        total = sum(summary.file_bytes for summary in self._summaries(versions))
        if total > max_bytes:
            raise TooLargeError(
                f"Your adapters would take {total} bytes, and your limit is {max_bytes}"
            )

    def check_pins(self, owner: str, name: str, target: Target) -> None:
        """Engines honour pins up to half of their pool, and silently drop the rest."""
        if (max_parameters := self._max_pinned_parameters()) is None:
            return
        others = (pinned for key, pinned in self._names.pinned.items() if key != (owner, name))
        versions = list_versions(target).union(*others)
        total = sum(summary.num_parameters for summary in self._summaries(versions))
        if total > max_parameters:
            raise AdapterError(
                f"Pinned adapters would hold {total} parameters, and half of the pool has room for "
                f"{max_parameters}; unpin another, or raise pool_bytes",
                "pinned",
            )

    def _summaries(self, versions: Iterable[str]) -> Iterator[AdapterSummary]:
        for version in versions:
            with suppress(DamagedAdapterError):  # which must not stop changes to other names
                yield self._get_version(version).summary
