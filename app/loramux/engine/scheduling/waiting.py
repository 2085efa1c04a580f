"""The order in which waiting requests get a batch slot."""

import bisect
from collections.abc import Callable, Iterator

from loramux.engine.scheduling.sequence import Sequence


class WaitingQueue:
    """Arrival order, bent so that requests for one adapter run together.

    A step reads every adapter in its batch, so fewer different ones make it faster. A request
    that is ready to run is overtaken only by the `window` requests that arrived next after it.
    """

    def __init__(self, window: int) -> None:
        self._window = window
        self._sequences: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    def add(self, sequence: Sequence) -> None:
        """A preempted sequence goes back to its old place."""
        bisect.insort(self._sequences, sequence, key=_arrival)

    def remove(self, sequence: Sequence) -> None:
        del self._sequences[bisect.bisect_left(self._sequences, sequence.arrival, key=_arrival)]

    def candidates(self, is_ready: Callable[[Sequence], bool]) -> list[Sequence]:
        """The ready requests that may go next, best first.

        Preempted ones lead, since their clients are mid-stream. Then come those that add no adapter
        to the batch, and then the other adapters' in groups, oldest group first.
        """
        groups: dict[object, list[Sequence]] = {"preempted": [], "no new adapter": []}
        end = None
        for sequence in self._sequences:
            if end is not None and sequence.arrival > end:
                break
            if not is_ready(sequence):
                continue
            if end is None:
                end = sequence.arrival + self._window
            if sequence.num_cached_tokens is not None:
                groups["preempted"].append(sequence)
            elif sequence.adapter is None or sequence.adapter.num_running:
                groups["no new adapter"].append(sequence)
            else:
                groups.setdefault(sequence.adapter, []).append(sequence)
        return [sequence for group in groups.values() for sequence in group]


def _arrival(sequence: Sequence) -> int:
    return sequence.arrival
