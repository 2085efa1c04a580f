"""A reply as a list of blocks: thoughts, texts and calls, each opened, grown and closed in turn.

Responses calls them output items, and Anthropic content blocks. Both stream them in the same way,
so each of those dialects only says how a block and a step are spelled.
"""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import orjson

from loramux.api.caller import Caller
from loramux.api.job_body import JobBody
from loramux.api.replies import event
from loramux.errors import LoramuxError
from loramux.gateway.chat import Chat
from loramux.gateway.job import Job
from loramux.results import Completion
from loramux.text.chat.events import (
    Arguments,
    CallAbandoned,
    CallEnd,
    CallStart,
    Content,
    Event,
    Reasoning,
    new_call_id,
)
from loramux.text.conversation import Conversation

LONGEST_SILENCE_S = 5.0
"""While a call is held back. Proxies close a stream that seems idle."""

Json = dict[str, Any]
BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: BlockKind
    index: int
    """Among the blocks that were opened."""
    tool: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = False

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class BlockStep(NamedTuple):
    change: Literal["opened", "grew", "closed"]
    block: Block
    text: str = ""


class Blocks:
    """Turns one reply's events into steps.

    A call of one of `eager_tools` is passed on as it is written. Any other is held back until it
    is whole, and leaves no block if it is abandoned.
    """

    def __init__(self, eager_tools: Container[str] = ()) -> None:
        self._eager_tools = eager_tools
        self._blocks: list[Block] = []
        self._open: Block | None = None
        self._held: list[Event] = []
        self._steps: list[BlockStep] = []

    @property
    def kept(self) -> list[Block]:
        """All but the abandoned calls, whose text is in the block that follows."""
        return [block for block in self._blocks if block.is_whole or block.kind != "call"]

    def feed(self, events: Iterable[Event]) -> list[BlockStep]:
        for each in events:
            if self._held or (isinstance(each, CallStart) and each.name not in self._eager_tools):
                self._hold(each)
            else:
                self._apply(each)
        return self._take_steps()

    def finish(self, is_cut_off: bool) -> list[BlockStep]:
        if not self._blocks:  # clients look for the answer in a block, even if it is empty
            self._start("text")
        self._close(is_whole=not is_cut_off)
        return self._take_steps()

    def _hold(self, event: Event) -> None:
        self._held.append(event)
        if isinstance(event, CallEnd):
            for each in self._held:
                self._apply(each)
        if isinstance(event, CallEnd | CallAbandoned):
            self._held.clear()

    def _apply(self, event: Event) -> None:
        match event:
            case Reasoning(text):
                self._grow("reasoning", text)
            case Content(text):
                self._grow("text", text)
            case Arguments(text):
                self._grow("call", text)
            case CallStart(name):
                self._start("call", name, new_call_id())
            case CallEnd() | CallAbandoned():
                self._close(is_whole=isinstance(event, CallEnd))

    def _start(self, kind: BlockKind, tool: str = "", call_id: str = "") -> Block:
        self._close(is_whole=True)
        self._open = block = Block(kind, len(self._blocks), tool, call_id)
        self._blocks.append(block)
        self._steps.append(BlockStep("opened", block))
        return block

    def _grow(self, kind: BlockKind, text: str) -> None:
        if not text:
            return
        block = self._open if self._open and self._open.kind == kind else self._start(kind)
        block.pieces.append(text)
        if self._steps and self._steps[-1].change == "grew":  # one delta for each chunk
            text = self._steps.pop().text + text
        self._steps.append(BlockStep("grew", block, text))

    def _close(self, is_whole: bool) -> None:
        if block := self._open:
            block.is_whole, self._open = is_whole, None
            self._steps.append(BlockStep("closed", block))

    def _take_steps(self) -> list[BlockStep]:
        steps, self._steps = self._steps, []
        return steps


class BlockWriter(Protocol):
    """A dialect's spelling of one reply. Each of a stream's events has a `type`."""

    def whole(self, blocks: list[Block]) -> Json: ...
    def start(self) -> list[Json]: ...
    def step(self, step: BlockStep) -> list[Json]: ...
    def end(self, blocks: list[Block]) -> list[Json]: ...
    def fail(self, error: LoramuxError) -> Json: ...


async def answer_in_blocks(
    call: Caller,
    body: JobBody,
    conversation: Conversation,
    job: Job,
    new_writer: Callable[[Chat], BlockWriter],
    eager_tools: Container[str],
) -> AsyncGenerator[bytes]:
    """Yield one JSON document, or a stream of events."""
    has_begun = False
    try:
        async with body.open(call) as model, call.gateway.chat(model, conversation, job) as chat:
            writer = new_writer(chat)
            if not body.stream:
                blocks, (completion,) = Blocks(), await chat.generation.results()
                _read(chat, blocks, completion)
                yield orjson.dumps(writer.whole(blocks.kept))
                return
            async for part in _stream(chat, Blocks(eager_tools), writer):
                has_begun = True
                yield part
    except LoramuxError as error:
        if not has_begun:  # it can still have a status of its own
            raise
        yield _named([writer.fail(error)])


async def _stream(chat: Chat, blocks: Blocks, writer: BlockWriter) -> AsyncIterator[bytes]:
    sent_at = 0.0
    async for ((_, completion),) in chat.generation.chunks():
        events = [] if sent_at else writer.start()
        for step in _read(chat, blocks, completion):
            events += writer.step(step)
        if completion.finish_reason:
            events += writer.end(blocks.kept)
        if events or time.monotonic() - sent_at > LONGEST_SILENCE_S:
            sent_at = time.monotonic()
            yield _named(events) or b": still writing\n\n"


def _read(chat: Chat, blocks: Blocks, completion: Completion) -> list[BlockStep]:
    steps = blocks.feed(chat.read(0, completion))
    if completion.finish_reason:
        steps += blocks.finish(is_cut_off=completion.finish_reason != "stop")
    return steps


def _named(events: list[Json]) -> bytes:
    return b"".join([b"event: %b\n%b" % (each["type"].encode(), event(each)) for each in events])
