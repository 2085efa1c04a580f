"""One reply's text, turned into events as it arrives.

Nothing that the model wrote is lost or mended, but for markers and the space around them. What
proves not to be a whole call of an allowed tool is content.
"""

from collections.abc import Callable, Sequence

from loramux.text.chat.events import CallAbandoned, CallEnd, CallStart, Content, Event, Reasoning
from loramux.text.chat.formats.interface import ToolUse
from loramux.text.chat.scanner import MalformedError, Reading, Scanner


class ReplyReader:
    """Runs a layout's `read`, and offers it the three steps that every reply is made of."""

    def __init__(self, read: Callable[["ReplyReader"], Reading[None]]) -> None:
        self.text = Scanner()
        self.num_calls = 0
        """Whole ones."""
        self.thinking_spans: list[tuple[int, int]] = []
        """Where each stretch of thinking starts and ends in the text, with its markers."""
        self._events = read(self)

    def feed(self, text: str, last: bool) -> list[Event]:
        """The events that are certain with this text."""
        self.text.add(text, last)
        return list(iter(lambda: next(self._events, None), None))

    def read_reasoning(self, closer: str) -> Reading[None]:
        """Read to the end of `closer`. What was read and not yet taken counts as the opener."""
        text, start = self.text, self.text.num_taken
        self.thinking_spans.append((start, start))
        for event in self._pass_on(["\n" + closer, closer], Reasoning):
            self.thinking_spans[-1] = start, text.num_taken + text.position
            yield event
        yield from text.accept(closer)
        text.take()
        self.thinking_spans[-1] = start, text.num_taken

    def read_content(self, until: Sequence[str] = ()) -> Reading[None]:
        """Read up to the first of these markers. What was read and not yet taken is content too."""
        if passed := self.text.take():
            yield Content(passed)
        yield from self._pass_on(until, Content)

    def read_calls(self, use: ToolUse) -> Reading[bool]:
        """False if they end badly. The text since the last whole call is then left to be taken."""
        is_open = False
        try:
            for event in use.chat_format.read_calls(self.text, use.tools):
                if isinstance(event, CallStart):
                    if event.name not in use.tools or (self.num_calls and not use.several):
                        raise MalformedError
                    is_open = True
                elif isinstance(event, CallEnd):
                    is_open = False
                    self.num_calls += 1
                    self.text.take()
                yield event
        except MalformedError:
            if is_open:
                yield CallAbandoned()
            return False
        self.text.take()
        return True

    def _pass_on(self, markers: Sequence[str], kind: type[Content | Reasoning]) -> Reading[None]:
        for event in self.text.until(markers, kind):
            if event is None:
                self.text.take()
            yield event
        self.text.take()
