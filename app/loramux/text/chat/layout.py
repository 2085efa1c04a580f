"""How a reply is divided into thinking, text and calls: reading that, and holding a model to it.

The two belong together. A grammar must allow nothing that is then read as a call it did not hold.
"""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from loramux.errors import RequestError
from loramux.text.chat.formats.interface import ToolUse
from loramux.text.chat.reader import ReplyReader
from loramux.text.chat.scanner import SPACE, Reading
from loramux.text.chat.thinking import THOUGHT_MARKERS, THOUGHTS, Thought
from loramux.text.grammar import Rules
from loramux.text.schemas import Schema

_BARE_CALLS = {"{": r"\{", "[": r"\[\s*\{"}
"""How calls begin, by their bare opener."""


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    """Its fields say where the prompt leaves the model."""

    continued: bool = False
    """Inside a message that the request began."""
    open_thought: Thought | None = None
    possible_thought: Thought | None = None
    """One that the model may choose to open."""

    @property
    @abstractmethod
    def markers(self) -> frozenset[str]:
        """Those that it looks for even without tools."""

    @abstractmethod
    def read(self, reply: ReplyReader, use: ToolUse | None) -> Reading[None]:
        """Read the whole reply."""

    @abstractmethod
    def rule(
        self, rules: Rules, use: ToolUse | None, must_call: bool, schema: Schema | None
    ) -> str:
        """The grammar of the whole reply, whose text is free or fits `schema`."""


class ThoughtThenAnswer(Layout):
    """Nearly every model's: any thinking comes first, and calls stand in the answer's text."""

    @property
    def markers(self) -> frozenset[str]:
        return THOUGHT_MARKERS

    def read(self, reply: ReplyReader, use: ToolUse | None) -> Reading[None]:
        text, by_opener = reply.text, {each.opener: each for each in THOUGHTS}
        if thought := self.open_thought or by_opener.get((yield from text.accept(*by_opener))):
            yield from text.span(SPACE)
            yield from reply.read_reasoning(thought.closer)
            yield from text.span(SPACE)
            text.take()
        yield from _read_answer(reply, use) if use else reply.read_content()

    def rule(
        self, rules: Rules, use: ToolUse | None, must_call: bool, schema: Schema | None
    ) -> str:
        answer = rules.either([_answer_rule(rules, use, must_call, schema)])
        if not (thought := self.open_thought or self.possible_thought):
            return answer
        after_opener = rf"{rules.up_to(thought.closer)} /\n{{1,2}}/? {answer}"
        if self.open_thought:
            return after_opener
        return rules.either([f"{rules.marker(thought.opener)} {after_opener}", answer])


def _read_answer(reply: ReplyReader, use: ToolUse) -> Reading[None]:
    text, opener = reply.text, use.chat_format.opener
    openers = [opener, use.bare_opener]  # a bare one counts only at the start
    later_openers = [opener] if opener and not use.beside_schema else []
    while True:
        yield from text.span(SPACE)
        if reply.num_calls and not (yield from text.peek()):
            return
        is_call = (yield from text.sees(*openers)) and (yield from reply.read_calls(use))
        openers = [opener]
        if not is_call:
            yield from reply.read_content(later_openers)
            if not (yield from text.peek()):
                return


def _answer_rule(rules: Rules, use: ToolUse | None, must_call: bool, schema: Schema | None) -> str:
    if use is None:
        assert schema is not None
        return rules.schema(schema)
    chat_format = use.chat_format
    after_opener = rules.either([chat_format.calls_rule(rules, use.tools, use.several)])
    opener = "" if chat_format.prefers_bare and use.bare_opener else chat_format.opener
    calls = f"{rules.marker(opener)} {after_opener}"
    if must_call:
        return calls
    if schema is None:
        return _text_then_any_calls(rules, use, after_opener)
    if use.bare_opener and schema.get("type") == "array":
        raise RequestError(
            "This model's calls are a JSON list, so beside tools its response_format cannot be one",
            "response_format",
        )
    return rules.either([calls, rules.schema(schema)])


def _text_then_any_calls(rules: Rules, use: ToolUse, after_opener: str) -> str:
    """The model is free until it opens a call, but may not begin as a bare call or a thought."""
    starts = [re.escape(thought.opener) for thought in THOUGHTS]
    starts += [_BARE_CALLS[use.bare_opener]] if use.bare_opener else []
    text = rules.terminal(rf"/(?s:.*)/ & ~/\s*({'|'.join(starts)})(?s:.*)/")
    answers = [text]
    if opener := use.chat_format.opener:
        answers.append(f"{rules.up_to(opener, text)} {after_opener}")
    if use.bare_opener:
        answers.append(after_opener)
    return rules.either(answers)
