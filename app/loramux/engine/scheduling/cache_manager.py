"""The pages of each running sequence: its blocks in every cache group, and its recurrent state.

A group without a window gets blocks for all of a sequence's tokens when it starts. A group with one
gets them a chunk ahead, and gives back those that fall behind. `models/pages.py` has the groups.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from loramux.engine.scheduling.page_pool import PagePool
from loramux.engine.scheduling.plan import PageCopy, PageGrant
from loramux.engine.scheduling.prefix_cache import Block, PrefixCache
from loramux.engine.scheduling.sequence import NEVER, Sequence
from loramux.engine.scheduling.snapshots import Snapshots
from loramux.models.pages import CacheShape


class Prefix(NamedTuple):
    """What a sequence can take from the cache, in place of computing its first blocks."""

    num_blocks: int
    blocks: list[list[Block]]
    """For each group, those of them that the next token reads."""
    snapshot: Block = ()
    num_shared_blocks: int = 0
    """How many it would be, if windows and states had been kept too."""


@dataclass
class PageChanges:
    """What the shards must be told."""

    grants: list[PageGrant] = field(default_factory=list)
    copies: list[PageCopy] = field(default_factory=list)


class _Group(NamedTuple):
    window: int
    pages_per_block: int
    first_table: int
    key_suffix: bytes


class CacheManager:
    def __init__(
        self,
        shape: CacheShape,
        pool: PagePool,
        prefixes: PrefixCache,
        *,
        page_tokens: int,
        max_chunk: int,
        caches_prefixes: bool,
    ) -> None:
        self._shape, self._pool, self._prefixes = shape, pool, prefixes
        self._page_tokens, self._max_chunk = page_tokens, max_chunk
        self._caches_prefixes = caches_prefixes
        first_tables = accumulate((group.pages_per_block for group in shape.groups), initial=0)
        self._groups = [
            _Group(*group, first, key_suffix=b"+" * first)
            for group, first in zip(shape.groups, first_tables, strict=False)
        ]
        self.snapshots = Snapshots(pool, prefixes, page_tokens)

    def count_pages(self, sequence: Sequence) -> int:
        """The most that it will hold at one time, for the tokens that it has."""
        return self._shape.count_pages(sequence.num_tokens, self._max_chunk, self._page_tokens)

    def count_to_start(self, sequence: Sequence, prefix: Prefix) -> int:
        """How many of the pool's available pages it will take."""
        is_parked = self._pool.is_parked
        in_use = sum(
            len(each) for blocks in prefix.blocks for each in blocks if not is_parked(each)
        )
        return (
            self.count_pages(sequence) - in_use + len(prefix.snapshot) * is_parked(prefix.snapshot)
        )

    def no_prefix(self) -> Prefix:
        return Prefix(0, [[] for _ in self._groups])

    def find_prefix(self, sequence: Sequence) -> Prefix:
        """The longest that every group can go on from. Nothing is held yet."""
        if not self._shares_prefixes(sequence) or sequence.reads_every_position:
            return self.no_prefix()
        num_blocks = (sequence.num_tokens - 1) // self._page_tokens  # the last token must run
        whole = {}
        for group in self._groups:
            if not group.window:
                whole[group] = self._find(sequence, group, range(num_blocks))
                num_blocks = len(whole[group])
        num_shared = num_blocks
        while num_blocks and (gap := self._find_gap(sequence, num_blocks)) is not None:
            num_blocks = gap
        blocks = [
            self._find(sequence, group, self._in_window(group, num_blocks))
            if group.window
            else whole[group][:num_blocks]
            for group in self._groups
        ]
        snapshot: Block = ()
        if self._shape.state_pages and num_blocks:
            (snapshot,) = self._prefixes.find([self.snapshots.key(sequence, num_blocks)])
        return Prefix(num_blocks, blocks, snapshot, num_shared)

    def start(self, sequence: Sequence, prefix: Prefix, changes: PageChanges) -> None:
        """Give its first pages to a sequence that has just got a batch slot."""
        sequence.num_offered_blocks = prefix.num_blocks
        sequence.num_computed_tokens = prefix.num_blocks * self._page_tokens
        sequence.blocks = prefix.blocks
        sequence.first_blocks = [prefix.num_blocks - len(blocks) for blocks in prefix.blocks]
        for group, first, blocks in zip(
            self._groups, sequence.first_blocks, sequence.blocks, strict=True
        ):
            self._prefixes.hold(blocks)
            self._grant(sequence, group, first, blocks, changes)
        if self._shape.state_pages:
            self._start_state(sequence, prefix, changes)
        self.extend(sequence, sequence.num_computed_tokens, sequence.num_tokens, changes)

    def trim(self, sequence: Sequence, start: int, end: int) -> int:
        """Give back what lies behind the windows at `start`; count the pages missing to `end`."""
        needed = 0
        for index, group in enumerate(self._groups):
            blocks, first = sequence.blocks[index], sequence.first_blocks[index]
            num_missing = self._end_block(group, start, end) - first - len(blocks)
            needed += max(num_missing, 0) * group.pages_per_block
            if group.window and (behind := self._first_block(group, start) - first):
                self.offer(sequence)
                self._prefixes.release(blocks[:behind])
                del blocks[:behind]
                sequence.first_blocks[index] += behind
        return needed

    def extend(self, sequence: Sequence, start: int, end: int, changes: PageChanges) -> None:
        """Move `sequence.room` on towards `end`, for a chunk of this plan that is at `start`."""
        room = NEVER
        for group, first, blocks in zip(
            self._groups, sequence.first_blocks, sequence.blocks, strict=True
        ):
            held = first + len(blocks)
            num_missing = max(self._end_block(group, start, end) - held, 0)
            pages = iter(self._pool.allocate(num_missing * group.pages_per_block))
            added = list(zip(*[pages] * group.pages_per_block, strict=True))
            self._grant(sequence, group, held, added, changes)
            blocks += added
            room = min(room, (held + num_missing) * self._page_tokens)
        if sequence.state:
            if self.snapshots.next_position(sequence) == start:
                changes.copies += self.snapshots.take(sequence)
            room = min(room, self.snapshots.next_position(sequence))
        sequence.room = room

    def offer(self, sequence: Sequence) -> None:
        """Cache full blocks once they are planned: a layer writes all KV before it reads any."""
        if not self._shares_prefixes(sequence):
            return
        page_tokens = self._page_tokens
        num_full = min(sequence.num_computed_tokens, len(sequence.token_ids)) // page_tokens
        for group, first, blocks in zip(
            self._groups, sequence.first_blocks, sequence.blocks, strict=True
        ):
            for index in range(sequence.num_offered_blocks, num_full):
                key = sequence.page_key(index, page_tokens) + group.key_suffix
                version = sequence.page_version(index, page_tokens)
                self._prefixes.offer(key, blocks[index - first], version)
        sequence.num_offered_blocks = num_full

    def stop(self, sequence: Sequence) -> None:
        self.offer(sequence)
        for blocks in sequence.blocks:
            self._prefixes.release(blocks)
        if sequence.state:
            self.snapshots.stop(sequence)
            self._pool.free(sequence.state)
        sequence.blocks, sequence.state = [], ()

    def _start_state(self, sequence: Sequence, prefix: Prefix, changes: PageChanges) -> None:
        """Without a snapshot its pages hold anything: at position 0, kernels start from zeros."""
        assert sequence.batch_slot is not None
        self._prefixes.hold([prefix.snapshot] if prefix.snapshot else [])
        sequence.state = tuple(self._pool.allocate(self._shape.state_pages))
        table = self._shape.pages_per_block
        changes.grants += [
            (table, sequence.batch_slot, index, page) for index, page in enumerate(sequence.state)
        ]
        if prefix.snapshot:
            changes.copies.append(self.snapshots.restore(sequence, prefix.snapshot))
        if self._shares_prefixes(sequence):
            self.snapshots.start(sequence, prefix.num_shared_blocks)

    def _find(self, sequence: Sequence, group: _Group, indices: Iterable[int]) -> list[Block]:
        keys = (sequence.page_key(i, self._page_tokens) + group.key_suffix for i in indices)
        return self._prefixes.find(keys)

    def _find_gap(self, sequence: Sequence, num_blocks: int) -> int | None:
        """If a state or a window is missing after `num_blocks`, the next length worth trying."""
        if (
            self._shape.state_pages
            and self.snapshots.key(sequence, num_blocks) not in self._prefixes
        ):
            return num_blocks - 1
        for group in self._groups:
            wanted = self._in_window(group, num_blocks) if group.window else range(0)
            if (num_found := len(self._find(sequence, group, reversed(wanted)))) < len(wanted):
                return num_blocks - num_found - 1
        return None

    def _in_window(self, group: _Group, num_blocks: int) -> range:
        return range(self._first_block(group, num_blocks * self._page_tokens), num_blocks)

    def _first_block(self, group: _Group, position: int) -> int:
        """The first in the window of the token at `position`."""
        return max(position + 1 - group.window, 0) // self._page_tokens

    def _end_block(self, group: _Group, start: int, end: int) -> int:
        if group.window:
            end = min(end, start + self._max_chunk)
        return -(-end // self._page_tokens)

    def _shares_prefixes(self, sequence: Sequence) -> bool:
        return self._caches_prefixes and sequence.request.prompt_embeddings is None

    @staticmethod
    def _grant(
        sequence: Sequence, group: _Group, first: int, blocks: list[Block], changes: PageChanges
    ) -> None:
        assert sequence.batch_slot is not None
        for index, block in enumerate(blocks, first):
            for table, page in enumerate(block, group.first_table):
                changes.grants.append((table, sequence.batch_slot, index, page))
