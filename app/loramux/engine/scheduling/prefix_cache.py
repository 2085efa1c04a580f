"""Full pages of KV, kept for later requests that begin the same way."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from loramux.engine.scheduling.page_pool import PagePool


@dataclass(slots=True)
class _CachedPage:
    key: bytes
    version: str | None
    num_users: int = 1


class PrefixCache:
    """Finds pages by key (see `Sequence.page_key`), and parks those that no request uses."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._pages: dict[bytes, int] = {}
        self._cached: dict[int, _CachedPage] = {}
        self._pages_by_version: dict[str | None, set[int]] = {}
        self.num_idle = 0

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached run of `keys` from the start. Nothing is held yet."""
        pages = []
        for key in keys:
            if key not in self._pages:
                break
            pages.append(self._pages[key])
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._cached[page].num_users += 1
            if self._cached[page].num_users == 1:
                self._pool.unpark(page)
                self.num_idle -= 1

    def offer(self, key: bytes, page: int, version: str | None) -> None:
        """Share a page that the caller holds. A duplicate of a cached one stays private."""
        if key not in self._pages:
            self._pages[key] = page
            self._cached[page] = _CachedPage(key, version)
            self._pages_by_version.setdefault(version, set()).add(page)

    def release(self, pages: list[int]) -> None:
        """Give up a sequence's pages, cached or private."""
        # Last first, so that a prefix is evicted from its end and what remains is still of use.
        for page in reversed(pages):
            cached = self._cached.get(page)
            if cached is None:
                self._pool.free([page])
                continue
            cached.num_users -= 1
            if cached.num_users == 0:
                self._pool.park(page, (page,), partial(self._drop, page))
                self.num_idle += 1

    def forget(self, version: str) -> None:
        """Free the pages computed under an adapter version that no request uses any more."""
        for page in list(self._pages_by_version.get(version, ())):
            self._pool.evict(page)

    def _drop(self, page: int) -> None:
        cached = self._cached.pop(page)
        del self._pages[cached.key]
        self._pages_by_version[cached.version].remove(page)
        if not self._pages_by_version[cached.version]:
            del self._pages_by_version[cached.version]
        self.num_idle -= 1
