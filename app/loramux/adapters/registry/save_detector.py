"""Tells when someone has finished saving an adapter into a folder, from its files' times alone.

A save writes several files, one after another. In between, the folder holds a new config beside old
weights, or new weights beside an old tokenizer: a valid adapter that nobody trained. So a save that
has rewritten every file is over once the folder is briefly still. One that has left some file alone
may be a deliberate edit, or may be half done, and only a long silence tells which.
"""

import math
from collections.abc import Iterable

from loramux.adapters.sources.folder import FileStamps

_TOGETHER_S = 2.0
"""On a first look, files that changed within this time of each other belong to one save."""
_SECOND_HALF_S = 60.0


class SaveDetector:
    """For one folder. Times are in seconds, on any one clock."""

    def __init__(
        self, stamps: FileStamps, now_s: float, age_s: float, still_s: float, patience_s: float
    ) -> None:
        """Begin with a first look, at which the newest file had been unchanged for `age_s`."""
        self._still_s, self._patience_s = still_s, patience_s
        self._stamps = stamps
        self._expected = set(stamps)
        newest_ns = max((stamp.changed_at_ns for stamp in stamps.values()), default=0)
        self._written = [
            name
            for name in _in_order_of_change(stamps, stamps)
            if newest_ns - stamps[name].changed_at_ns <= _TOGETHER_S * 1e9
        ]
        """The files of the latest save, in order."""
        self._touched = set(self._written)
        """All that have changed since `accept`, in however many saves."""
        self._began_at_s = self._changed_at_s = now_s - max(age_s, 0.0)
        self._num_rewrites, self._has_paused = 0, False
        self._accepted: tuple[set[str], float] = set(), -math.inf

    def look(self, stamps: FileStamps, now_s: float) -> None:
        changed = {name for name in stamps if stamps[name] != self._stamps.get(name)}
        deleted = self._stamps.keys() - stamps.keys()
        if not changed and not deleted:
            self._has_paused |= now_s - self._changed_at_s >= self._still_s
            return
        if not self._touched:
            self._began_at_s = now_s
        if self._has_paused and changed & self._touched:
            self._num_rewrites += 1
        self._written = [name for name in self._written if name not in deleted]
        for name in _in_order_of_change(changed, stamps):
            if name in self._written[:-1]:  # not a large file that still grows: the next save
                self._written = []
            if name not in self._written:
                self._written.append(name)
        self._touched |= changed | deleted
        self._stamps, self._changed_at_s, self._has_paused = stamps, now_s, False

    @property
    def is_complete(self) -> bool:
        """Whether the latest save has written every file."""
        return self._expected.union(self._stamps).issubset(self._written)

    def is_over(self, now_s: float) -> bool:
        # A trainer that keeps saving the same few files would never give the long silence.
        repeats = self._num_rewrites >= 2 and self._touched.issubset(self._written)
        wait_s = self._still_s if self.is_complete or repeats else self._patience_s
        return now_s - self._changed_at_s >= wait_s

    @property
    def is_second_half(self) -> bool:
        """Whether this only writes files that the save before it left out, and soon after it."""
        files, at_s = self._accepted
        return files.isdisjoint(self._touched) and self._began_at_s - at_s < _SECOND_HALF_S

    def accept(self) -> None:
        """The folder has been read as it stood at the last look. What follows is a new save."""
        if self._touched:
            self._accepted = self._touched, self._changed_at_s
        self._expected, self._written, self._touched = set(self._stamps), [], set()
        self._num_rewrites = 0


def _in_order_of_change(names: Iterable[str], stamps: FileStamps) -> list[str]:
    return sorted(names, key=lambda name: stamps[name].changed_at_ns)
