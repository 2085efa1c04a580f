"""Full blocks of KV and snapshots of state, kept for later requests that begin the same way."""

from collections.abc import Iterable, Reversible
from dataclasses import dataclass

from loramux.engine.scheduling.page_pool import PagePool

Block = tuple[int, ...]
"""Pages that are of use only together: 16 tokens of one cache group, or one recurrent state."""


@dataclass(slots=True)
class _CachedBlock:
    key: bytes
    version: str | None
    num_users: int = 1


class PrefixCache:
    """Finds blocks by key (see `Sequence.page_key`), and parks those that no request uses."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._blocks: dict[bytes, Block] = {}
        self._cached: dict[Block, _CachedBlock] = {}
        self._blocks_by_version: dict[str | None, set[Block]] = {}
        self.num_idle = 0
        """In pages."""

    def __contains__(self, key: bytes) -> bool:
        return key in self._blocks

    def find(self, keys: Iterable[bytes]) -> list[Block]:
        """The blocks of the longest cached run of `keys` from the start. Nothing is held yet."""
        blocks = []
        for key in keys:
            if key not in self._blocks:
                break
            blocks.append(self._blocks[key])
        return blocks

    def hold(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            cached = self._cached[block]
            cached.num_users += 1
            if cached.num_users == 1:
                self._pool.unpark(block)
                self.num_idle -= len(block)

    def offer(self, key: bytes, block: Block, version: str | None) -> None:
        """Share a block that the caller holds. A duplicate of a cached one stays private."""
        if key not in self._blocks:
            self._blocks[key] = block
            self._cached[block] = _CachedBlock(key, version)
            self._blocks_by_version.setdefault(version, set()).add(block)

    def release(self, blocks: Reversible[Block]) -> None:
        """Give up some of a sequence's blocks, cached or private."""
        drop = self._drop  # one object for them all
        # Last first, so that a prefix is evicted from its end and what remains is still of use.
        for block in reversed(blocks):
            cached = self._cached.get(block)
            if cached is None:
                self._pool.free(block)
                continue
            cached.num_users -= 1
            if cached.num_users == 0:
                self._pool.park(block, block, drop)
                self.num_idle += len(block)

    def discard(self, key: bytes) -> None:
        """Free a block now, if it is cached and idle."""
        if key in self._blocks and self._pool.is_parked(self._blocks[key]):
            self._pool.evict(self._blocks[key])

    def forget(self, version: str) -> None:
        """Free the blocks computed under an adapter version that no request uses any more."""
        for block in list(self._blocks_by_version.get(version, ())):
            self._pool.evict(block)

    def clear(self) -> None:
        """Free every block that no request uses."""
        for key in list(self._blocks):
            self.discard(key)

    def _drop(self, block: Block) -> None:
        cached = self._cached.pop(block)
        del self._blocks[cached.key]
        self._blocks_by_version[cached.version].remove(block)
        if not self._blocks_by_version[cached.version]:
            del self._blocks_by_version[cached.version]
        self.num_idle -= len(block)
