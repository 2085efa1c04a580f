"""One reply's text, turned into events as it arrives: first any thinking, then the answer.

Nothing that the model wrote is lost or mended, but for markers and the space around them. What
proves not to be a whole call of an allowed tool is content.
"""

from dataclasses import dataclass

from loramux.text.chat.events import CallAbandoned, CallEnd, CallStart, Content, Event, Reasoning
from loramux.text.chat.formats.interface import ChatFormat, Tools
from loramux.text.chat.scanner import SPACE, MalformedError, Reading, Scanner
from loramux.text.chat.thinking import THOUGHTS, Thought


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


class ReplyReader:
    def __init__(self, use: ToolUse | None, open_thought: Thought | None = None) -> None:
        self.num_calls = 0
        """Whole ones."""
        self.thinking_length = 0
        """The characters up to the end of the thinking, its markers included."""
        self._text = Scanner()
        self._events = self._read(use, open_thought)

    def feed(self, text: str, last: bool) -> list[Event]:
        """The events that are certain with this text."""
        self._text.add(text, last)
        return list(iter(lambda: next(self._events, None), None))

    def _read(self, use: ToolUse | None, thought: Thought | None) -> Reading[None]:
        if thought is None:
            by_opener = {each.opener: each for each in THOUGHTS}
            thought = by_opener.get((yield from self._text.accept(*by_opener)))
        if thought:
            yield from self._read_thought(thought)
        if use:
            yield from self._read_answer(use)
        else:
            yield from self._pass_on([], Content)

    def _read_thought(self, thought: Thought) -> Reading[None]:
        text, closers = self._text, ["\n" + thought.closer, thought.closer]
        yield from text.span(SPACE)
        for event in self._pass_on(closers, Reasoning):
            self.thinking_length = text.num_taken + text.position
            yield event
        yield from text.accept(thought.closer)
        self.thinking_length = text.num_taken + text.position
        yield from text.span(SPACE)
        text.take()

    def _read_answer(self, use: ToolUse) -> Reading[None]:
        text, opener = self._text, use.chat_format.opener
        openers = [opener, use.bare_opener]  # a bare one counts only at the start
        later_openers = [opener] if opener and not use.beside_schema else []
        while True:
            yield from text.span(SPACE)
            if self.num_calls and not (yield from text.peek()):
                return
            is_call = (yield from text.sees(*openers)) and (yield from self._read_calls(use))
            openers = [opener]
            if not is_call:
                if passed := text.take():
                    yield Content(passed)
                yield from self._pass_on(later_openers, Content)
                if not (yield from text.peek()):
                    return

    def _read_calls(self, use: ToolUse) -> Reading[bool]:
        """False if they end badly. The text since the last whole call is then left to be taken."""
        is_open = False
        try:
            for event in use.chat_format.read_calls(self._text, use.tools):
                if isinstance(event, CallStart):
                    if event.name not in use.tools or (self.num_calls and not use.several):
                        raise MalformedError
                    is_open = True
                elif isinstance(event, CallEnd):
                    is_open = False
                    self.num_calls += 1
                    self._text.take()
                yield event
        except MalformedError:
            if is_open:
                yield CallAbandoned()
            return False
        self._text.take()
        return True

    def _pass_on(self, markers: list[str], kind: type[Content | Reasoning]) -> Reading[None]:
        for event in self._text.until(markers, kind):
            if event is None:
                self._text.take()
            yield event
        self._text.take()
