"""Reading text that is still being written.

A parser is a generator, written as if it had the whole text: `yield from text.expect("{")`. Where
the text so far cannot decide a step, the step yields None, and goes on when more has come. So what
a parser finds cannot depend on how the text was split into chunks.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import NoReturn, TypeVar

from loramux.text.chat.events import Event
from loramux.text.stop_strings import find_partial_match

_Result = TypeVar("_Result")

Reading = Generator[Event | None, None, _Result]
"""Yields events, or None to wait for more text."""
Emit = Callable[[str], Event]

SPACE = re.compile(r"\s*")
NAME = re.compile(r"[\w.-]*")
"""Of a tool."""
_INSIDE_STRING = re.compile(r'[^"\\]+|\\.|"', re.DOTALL)
_OUTSIDE_STRING = re.compile(r'[\s\w.,:+-]+|["{}\[\]]')


class MalformedError(Exception):
    """The text is not what the parser expects. It never reaches a client: the text does."""


class Scanner:
    def __init__(self) -> None:
        self.position = 0
        """A parser may move this back, though not past what has been taken."""
        self.num_taken = 0
        self._text = ""
        self._ended = False

    def add(self, text: str, last: bool) -> None:
        self._text += text
        self._ended = last

    def take(self) -> str:
        """Remove and return the text that has been read."""
        taken, self._text = self._text[: self.position], self._text[self.position :]
        self.num_taken += self.position
        self.position = 0
        return taken

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters, which are fewer only at the end."""
        while len(self._text) < self.position + count and not self._ended:
            yield None
        return self._text[self.position : self.position + count]

    def sees(self, *literals: str) -> Reading[str]:
        """The first of `literals` that comes next, or nothing. It is not read."""
        for literal in literals:
            count = 1
            while (ahead := (yield from self.peek(count))) == literal[:count]:
                if ahead == literal:
                    break
                count += 1
            if literal and ahead == literal:
                return literal
        return ""

    def accept(self, *literals: str, after: re.Pattern[str] | None = SPACE) -> Reading[str]:
        """Read one of `literals` and the space before it, or else read nothing."""
        start = self.position
        if after:
            yield from self.span(after)
        found = yield from self.sees(*literals)
        self.position = self.position + len(found) if found else start
        return found

    def expect(self, *literals: str) -> Reading[str]:
        if found := (yield from self.accept(*literals)):
            return found
        raise MalformedError

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read a run of characters, given a pattern of the form `[...]*`."""
        start = self.position
        while (yield from self.peek()) and self._match(characters):
            pass
        return self._text[start : self.position]

    def until(self, markers: Sequence[str], emit: Emit | None = None) -> Reading[str]:
        """Read up to the first of `markers`, or to the end. `emit` gets the text as it comes."""
        start = self.position
        while True:
            text, here = self._text, self.position
            found = _any_of(markers).search(text, here) if markers else None
            end = found.start() if found else len(text)
            partial = len(text) if self._ended else here + find_partial_match(text[here:], markers)
            self.position = min(end, partial)
            if emit and self.position > here:
                yield emit(text[here : self.position])
            if self._ended or (found and end <= partial):
                return "" if emit else text[start:end]
            yield None

    def json(self, emit: Emit | None = None) -> Reading[str]:
        """Read a JSON object or string. `emit` gets it as it comes, all but its last character."""
        start, depth, in_string = self.position, 0, False
        if not (yield from self.sees("{", '"')):
            raise MalformedError
        while True:
            if (yield from self.peek()) == "\\":
                yield from self.peek(2)
            piece = self._match(_INSIDE_STRING if in_string else _OUTSIDE_STRING)
            if not piece:
                raise MalformedError
            if piece == '"':
                in_string = not in_string
            elif not in_string:
                depth += (piece in "{[") - (piece in "}]")
            if not (depth or in_string):
                break
            if emit:
                yield emit(piece)
        written = self._text[start : self.position]
        parse_json(written)
        return written

    def _match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self.position)
        if match is None:
            return ""
        self.position = match.end()
        return match[0]


def parse_json(text: str) -> object:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        raise MalformedError from None


def _any_of(markers: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
