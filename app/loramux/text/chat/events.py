"""What a reply means, in no model's format and no API's.

A call is `CallStart`, its `Arguments` in pieces, and then `CallEnd` or `CallAbandoned`. Calls do
not overlap. Only with `CallEnd` do the pieces make a whole JSON object, so a client that has been
streamed an abandoned call cannot run it by mistake.
"""

import secrets
import string
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class Arguments:
    text: str


@dataclass(frozen=True)
class CallEnd:
    pass


@dataclass(frozen=True)
class CallAbandoned:
    """The call was cut off or malformed. Its text follows as `Content`."""


Event = Reasoning | Content | CallStart | Arguments | CallEnd | CallAbandoned


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


def join_events(events: Iterable[Event]) -> Reply:
    """The whole reply, from all of its events."""
    reasoning, content, calls = [], [], []
    name, arguments = "", list[str]()
    for event in events:
        match event:
            case Reasoning(text):
                reasoning.append(text)
            case Content(text):
                content.append(text)
            case CallStart():
                name, arguments = event.name, []
            case Arguments(text):
                arguments.append(text)
            case CallEnd():
                calls.append(Call(name, "".join(arguments)))
    return Reply("".join(reasoning), "".join(content), calls)


def new_call_id() -> str:
    """Nine letters and digits, which Mistral's templates insist on when the call comes back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
