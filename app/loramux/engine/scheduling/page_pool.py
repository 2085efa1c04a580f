"""Who holds which page. Running requests, cached prefixes and adapters share one free list."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

Owner = TypeVar("Owner", bound=Hashable)


class PagePool:
    """A page is free, held, or *parked*: its owner keeps it until someone else needs the room.

    A page may be handed out again while a step that reads it is still on the device. That is safe
    because every write to the pool is queued behind the steps launched before it.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._free = list(reversed(range(num_pages)))
        # Apart, since a pair for each cached block would have the garbage collector stall steps.
        self._parked: OrderedDict[Hashable, Sequence[int]] = OrderedDict()
        self._on_evict: dict[Hashable, Callable[[Any], None]] = {}
        self._num_parked = 0

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_available(self) -> int:
        """How many pages `allocate` could return."""
        return len(self._free) + self._num_parked

    def allocate(self, count: int) -> list[int]:
        """Take `count` pages, evicting whatever has been parked longest if need be."""
        assert count <= self.num_available
        while len(self._free) < count:
            self.evict(next(iter(self._parked)))
        return [self._free.pop() for _ in range(count)]

    def free(self, pages: Sequence[int]) -> None:
        self._free.extend(reversed(pages))

    def park(self, owner: Owner, pages: Sequence[int], on_evict: Callable[[Owner], None]) -> None:
        """Offer `pages` for eviction; `on_evict` is called with the owner once they are gone."""
        assert owner not in self._parked
        self._parked[owner], self._on_evict[owner] = pages, on_evict
        self._num_parked += len(pages)

    def unpark(self, owner: Hashable) -> None:
        """Hold the owner's pages again."""
        self._num_parked -= len(self._parked.pop(owner))
        del self._on_evict[owner]

    def is_parked(self, owner: Hashable) -> bool:
        return owner in self._parked

    def evict(self, owner: Hashable) -> None:
        """Free the owner's parked pages now."""
        pages, on_evict = self._parked[owner], self._on_evict[owner]
        self.unpark(owner)
        self.free(pages)
        on_evict(owner)
