"""What a chat format supplies: how one family of models writes tool calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loramux.text.chat.events import Call
from loramux.text.chat.scanner import Reading, Scanner
from loramux.text.grammar import Rules
from loramux.text.schemas import Schema

if TYPE_CHECKING:
    from loramux.text.chat.layout import Layout

Tools = Mapping[str, Schema]
"""The schema of each tool's arguments, by the tool's name."""

ANY_ARGUMENTS: Schema = {"type": "object"}
"""What a grammar holds a tool to, if it is not strict."""


@dataclass(frozen=True, kw_only=True)
class ChatFormat(ABC):
    name: str
    sign: str
    """A regular expression that is found in what this family's templates make of a sample chat."""
    opener: str = ""
    """Calls begin at this marker, anywhere in the answer."""
    bare_opener: str = ""
    """Or the answer begins with the calls themselves, and this is their first character."""
    prefers_bare: bool = False
    """Whether the models usually leave out the opener."""
    other_markers: tuple[str, ...] = ()
    handover: str = ""
    """A token with which the model stops for its results, in place of its end of turn."""
    layout: type[Layout] | None = None
    """Only if a reply is not simply thinking, and then an answer with calls in it."""

    @property
    def markers(self) -> frozenset[str]:
        """Some are special tokens, which must stay in the text to be read."""
        return frozenset((self.opener, *self.other_markers))

    @abstractmethod
    def read_calls(self, text: Scanner, tools: Tools) -> Reading[None]:
        """Read from an opener to the end of the calls that it opens, and yield their events.

        Raises `MalformedError`, though never before it has read the opener.
        """

    @abstractmethod
    def write_calls(self, calls: Sequence[Call]) -> str:
        """Calls as the model writes them, for a template that leaves earlier ones out."""

    @abstractmethod
    def calls_rule(self, rules: Rules, tools: Tools, several: bool) -> str:
        """The grammar of all that follows the first opener."""


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    """The calls that one request allows."""

    chat_format: ChatFormat
    tools: Tools
    several: bool = True
    beside_schema: bool = False
    """The answer is either calls or a JSON document, which must not be taken for a call."""

    @property
    def bare_opener(self) -> str:
        chat_format = self.chat_format
        return "" if self.beside_schema and chat_format.opener else chat_format.bare_opener
