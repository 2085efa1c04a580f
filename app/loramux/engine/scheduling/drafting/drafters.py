"""Sources of guesses that need no model: n-grams, and a prediction that came with the request.

They hold tokens as *text*, a string with one character for each token, so that `str.rfind` does the
searching and no index has to be kept.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Protocol

_MATCH_LENGTHS = (2, 4, 8)
_BOUNDARY = chr(0x10FFFF)  # no token
_MOST_TOKENS_OF_AN_OWNER = 2**15  # a search of these takes some 30 µs
_MOST_TOKENS = 2**23  # 32 MiB


@dataclass
class Guess:
    """What a sequence's tokens may be, from position `start` on."""

    kind: tuple[str, int]
    """Its source, and how long a match lies behind it. Acceptance is measured for each kind."""
    start: int
    token_ids: list[int]

    def from_position(self, position: int) -> list[int]:
        return self.token_ids[position - self.start :]


class Drafter(Protocol):
    """Guesses for one sequence. A wrong guess costs time, and can never change an answer."""

    def guess(self, text: str, count: int) -> Guess | None:
        """Up to `count` tokens to follow `text`, which only grows from call to call."""


def as_text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))


def _as_tokens(text: str) -> list[int]:
    return list(map(ord, text))


def _find_ending(text: str, source: str, end: int) -> tuple[int, int]:
    """The longest ending of `text` in `source[:end]`: its length or 0, and where it last ends."""
    found = 0, 0
    for length in _MATCH_LENGTHS:
        start = source.rfind(text[-length:], 0, end) if length <= len(text) else -1
        if start < 0:
            break
        end = start + length
        found = length, end
    return found


class OwnNgrams:
    """What followed the sequence's last tokens when they came before, in the prompt or since."""

    def guess(self, text: str, count: int) -> Guess | None:
        length, end = _find_ending(text, text, len(text) - 1)
        if not length:
            return None
        following = text[end : end + count]
        following *= -(-count // len(following))  # it reached the end, so the text repeats itself
        return Guess(("own", length), len(text), _as_tokens(following[:count]))


class Answers:
    """The latest answers of each owner. Whoever has gone longest without one is forgotten first."""

    def __init__(self) -> None:
        self._texts: OrderedDict[Hashable, str] = OrderedDict()
        self.num_tokens = 0

    def add(self, owner: Hashable, token_ids: list[int], num_prompt_tokens: int) -> None:
        """The prompt's last tokens are kept too, so that an answer's first ones can be guessed."""
        first = max(num_prompt_tokens - _MATCH_LENGTHS[-1], 0)
        earlier = self._texts.pop(owner, "")
        text = (earlier + as_text(token_ids[first:]) + _BOUNDARY)[-_MOST_TOKENS_OF_AN_OWNER:]
        self._texts[owner] = text
        self.num_tokens += len(text) - len(earlier)
        while self.num_tokens > _MOST_TOKENS or len(self._texts) > _MOST_TOKENS // 256:
            self.num_tokens -= len(self._texts.popitem(last=False)[1])

    def of(self, owner: Hashable) -> str:
        return self._texts.get(owner, "")


class EarlierAnswers:
    """What followed the sequence's last tokens in its owner's other answers."""

    def __init__(self, answers: Answers, owner: Hashable) -> None:
        self._answers, self._owner = answers, owner

    def guess(self, text: str, count: int) -> Guess | None:
        source = self._answers.of(self._owner)
        length, end = _find_ending(text, source, len(source))
        following = source[end : end + count].partition(_BOUNDARY)[0] if length else ""
        return Guess(("answers", length), len(text), _as_tokens(following)) if following else None


class Prediction:
    """Follows the expected answer.

    After a difference it goes on as if tokens had only been replaced, until the answer's last
    tokens turn up somewhere else in the prediction.
    """

    def __init__(self, token_ids: Iterable[int], num_prompt_tokens: int) -> None:
        self._expected = as_text(token_ids)
        self._num_prompt_tokens = num_prompt_tokens
        self._lead = 0  # of the place in the prediction over the answer's length
        self._sure_place = 0

    def guess(self, text: str, count: int) -> Guess | None:
        num_written = len(text) - self._num_prompt_tokens
        ending = text[len(text) - min(num_written, _MATCH_LENGTHS[-1]) :]
        place, agreed = num_written + self._lead, 0
        for length in (1, *_MATCH_LENGTHS):
            tail = ending[-length:]
            if self._expected[max(place - len(tail), 0) : place] == tail:
                agreed = length
            elif 1 < length <= len(ending) and (found := self._find(tail)) is not None:
                place, agreed = found, length
            elif length > 1:
                break
        self._lead = place - num_written
        if agreed == _MATCH_LENGTHS[-1]:
            self._sure_place = place
        following = self._expected[place : place + count]
        if not following:
            return None
        return Guess(("prediction", agreed), len(text), _as_tokens(following))

    def _find(self, tail: str) -> int | None:
        """Where it next ends after the last place that was sure, or else before that."""
        start = self._expected.find(tail, max(self._sure_place - len(tail), 0))
        if start < 0:
            start = self._expected.rfind(tail)
        return None if start < 0 else start + len(tail)
