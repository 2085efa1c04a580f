"""Recurrent states in the prefix cache.

A state cannot be rolled back, so a later request can resume only from where a copy was kept. That
is done where requests come back to:

- just before the end of a prompt, since a template may rewrite its last tokens in the next turn;
- along an answer, each copy replacing the one before;
- where a prompt leaves the cached KV of an earlier one, as after a shared system prompt.
"""

from dataclasses import dataclass

from loramux.engine.scheduling.page_pool import PagePool
from loramux.engine.scheduling.plan import PageCopy
from loramux.engine.scheduling.prefix_cache import Block, PrefixCache
from loramux.engine.scheduling.sequence import NEVER, Sequence

INTERVAL_BLOCKS = 8
"""Between an answer's snapshots. One in a prompt costs it a step, and must save half as many."""


@dataclass
class _Schedule:
    in_prompt: list[int]
    """The positions still to come, descending."""
    in_answer: int
    last_of_answer: bytes = b""


class Snapshots:
    def __init__(self, pool: PagePool, prefixes: PrefixCache, page_tokens: int) -> None:
        self._pool, self._prefixes, self._page_tokens = pool, prefixes, page_tokens
        self._schedules: dict[Sequence, _Schedule] = {}
        # Held until the plan that copies them has been launched, or an upload might get in first.
        self._in_plan: dict[Sequence, Block] = {}

    def key(self, sequence: Sequence, num_blocks: int) -> bytes:
        return sequence.page_key(num_blocks - 1, self._page_tokens) + b"state"

    def start(self, sequence: Sequence, num_shared_blocks: int) -> None:
        """Choose a new sequence's positions. That many of its blocks have cached KV."""
        page_tokens, interval = self._page_tokens, INTERVAL_BLOCKS * self._page_tokens
        near_end = (sequence.num_prompt_tokens // page_tokens - 1) * page_tokens
        positions = [sequence.num_computed_tokens]
        for position in (min(num_shared_blocks * page_tokens, near_end), near_end):
            if position - positions[-1] >= max(interval // 2, 1):
                positions.append(position)
        in_answer = -(-sequence.num_tokens // interval) * interval
        self._schedules[sequence] = _Schedule(positions[:0:-1], in_answer)

    def stop(self, sequence: Sequence) -> None:
        self._schedules.pop(sequence, None)
        if sequence in self._in_plan:  # so that its version can be forgotten at once
            self._prefixes.release([self._in_plan.pop(sequence)])

    def next_position(self, sequence: Sequence) -> int:
        """No chunk may cross it."""
        schedule = self._schedules.get(sequence)
        if schedule is None:
            return NEVER
        return schedule.in_prompt[-1] if schedule.in_prompt else schedule.in_answer

    def restore(self, sequence: Sequence, snapshot: Block) -> PageCopy:
        """The caller holds `snapshot`, and hands it over."""
        self._in_plan[sequence] = snapshot
        return PageCopy(snapshot, sequence.state)

    def take(self, sequence: Sequence) -> list[PageCopy]:
        """Save the state of a sequence that has reached its next position, if there is room."""
        schedule, size = self._schedules[sequence], len(sequence.state)
        num_blocks = sequence.num_computed_tokens // self._page_tokens
        key = self.key(sequence, num_blocks)
        if schedule.in_prompt:
            schedule.in_prompt.pop()
        else:
            self._prefixes.discard(schedule.last_of_answer)
            schedule.in_answer += INTERVAL_BLOCKS * self._page_tokens
            schedule.last_of_answer = b"" if key in self._prefixes else key
        if key in self._prefixes or self._pool.num_available < 2 * size:
            return []
        snapshot = tuple(self._pool.allocate(size))
        version = sequence.page_version(num_blocks - 1, self._page_tokens)
        self._prefixes.offer(key, snapshot, version)
        self._in_plan[sequence] = snapshot
        return [PageCopy(sequence.state, snapshot)]

    def release_copied(self) -> None:
        """Call this before each plan."""
        while self._in_plan:
            self._prefixes.release([self._in_plan.popitem()[1]])
