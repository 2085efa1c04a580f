"""Ending a stream of text at a stop string, without ever sending a part of one.

A stop string may hold a special token, such as `<|im_start|>`, that the text leaves out. Such a
token passes through here as a *stand-in*: one lone surrogate, which no real text contains. The
stop strings are sought both with the stand-ins and in the text as the reader will see it.
"""

import bisect
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from loramux.errors import RequestError

_SURROGATES = range(0xD800, 0xE000)


class _Patterns(NamedTuple):
    stand_ins: Mapping[int, str]
    """By token id."""
    spellings: Mapping[str, str]
    """The token's text, by stand-in."""
    with_stand_ins: tuple[str, ...]


class StopStrings:
    """One sequence's search. `hidden` are the ids and texts of the tokens that are left out."""

    def __init__(
        self, stops: tuple[str, ...], hidden: frozenset[tuple[int, str]], keep_match: bool
    ) -> None:
        self.found: str | None = None
        self.stand_ins, self._spellings, self._with_stand_ins = _patterns(stops, hidden)
        self._stops, self._keep_match = stops, keep_match
        self._held = ""  # the end of the text, while it may be the start of a stop string
        self._of_interest = frozenset([*(stop[0] for stop in stops), *self._spellings])

    def feed(self, new_text: str, may_stop: bool, last: bool) -> Sequence[str]:
        """What the reader sees of each character that is now certain to be in the text."""
        if not self._held and self._of_interest.isdisjoint(new_text):  # as for most tokens
            return new_text
        text = self._held + new_text
        match = min(self._matches(text), default=None) if may_stop else None
        if match:
            certain, end, number = match
            self.found = self._stops[number]
            kept = text[certain:end] if self._keep_match else ""
        else:
            certain, kept = len(text) if last else self._partial_match(text), ""
        self._held = text[certain:]
        shown = ["" if each in self._spellings else each for each in text[:certain]]
        return shown + [self._spellings.get(each, each) for each in kept]

    def _matches(self, text: str) -> Iterator[tuple[int, int, int]]:
        """The start, the end and the number of each stop string that is there.

        Only those that end in the new text count: others came while it was too soon to stop.
        """
        for view, positions, stops in self._views(text):
            num_old = bisect.bisect_left(positions, len(self._held))
            for number, stop in enumerate(stops):
                if (start := view.find(stop, max(0, num_old - len(stop) + 1))) >= 0:
                    yield positions[start], positions[start + len(stop) - 1] + 1, number

    def _partial_match(self, text: str) -> int:
        return min(
            [*positions, len(text)][find_partial_match(view, stops)]
            for view, positions, stops in self._views(text)
        )

    def _views(self, text: str) -> Iterator[tuple[str, Sequence[int], Sequence[str]]]:
        """Each form of `text`, where its characters are in `text`, and what to seek in it."""
        if self._spellings.keys().isdisjoint(text):
            yield text, range(len(text)), self._stops
            return
        yield text, range(len(text)), self._with_stand_ins
        positions = [index for index, each in enumerate(text) if each not in self._spellings]
        yield "".join(text[index] for index in positions), positions, self._stops


def find_partial_match(text: str, markers: Sequence[str]) -> int:
    """The first index from which the rest of `text` begins one of `markers`, else its length."""
    for start in range(max(0, len(text) - max(map(len, markers), default=0)), len(text)):
        rest = text[start:]
        if any(marker.startswith(rest) for marker in markers):
            return start
    return len(text)


@functools.lru_cache(maxsize=64)
def _patterns(stops: tuple[str, ...], hidden: frozenset[tuple[int, str]]) -> _Patterns:
    named = {text: token_id for token_id, text in hidden if any(text in stop for stop in stops)}
    if len(named) > len(_SURROGATES):
        raise RequestError(f"The stop strings hold over {len(_SURROGATES)} special tokens", "stop")
    if not named:
        return _Patterns({}, {}, stops)
    stand_ins = dict(zip(named, map(chr, _SURROGATES), strict=False))
    any_named = re.compile("|".join(map(re.escape, sorted(named, key=len, reverse=True))))
    return _Patterns(
        {named[text]: stand_in for text, stand_in in stand_ins.items()},
        {stand_in: text for text, stand_in in stand_ins.items()},
        tuple(any_named.sub(lambda match: stand_ins[match[0]], stop) for stop in stops),
    )
