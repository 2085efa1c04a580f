"""gpt-oss's harmony. A reply is a run of messages, each on a channel, even without tools:

    <|channel|>analysis<|message|>The tables will know.<|end|><|start|>assistant
    <|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port": "Oban"}<|call|>

`analysis` is reasoning. `final` is content, and so is `commentary` without a recipient. The
recipient may also come before the channel, as the template writes it. A call ends the reply.
"""

import re
from collections.abc import Sequence

from loramux.text.chat.events import Call
from loramux.text.chat.formats.interface import ChatFormat, Tools, ToolUse
from loramux.text.chat.formats.json_calls import read_named_call
from loramux.text.chat.layout import Layout
from loramux.text.chat.reader import ReplyReader
from loramux.text.chat.scanner import NAME, SPACE, Reading, Scanner
from loramux.text.grammar import Rules, literal
from loramux.text.schemas import Schema

_START, _CHANNEL, _TYPE, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_END, _CALL = "<|end|>", "<|call|>"
_NEXT = f"{_START}assistant"
_CHANNELS = ("analysis", "commentary", "final")
_TO = "to=functions."


class _Channels(Layout):
    @property
    def markers(self) -> frozenset[str]:
        return frozenset((_START, _CHANNEL, _TYPE, _MESSAGE, _END))

    def read(self, reply: ReplyReader, use: ToolUse | None) -> Reading[None]:
        text = reply.text
        if self.continued:
            yield from reply.read_content([_END])
        while (yield from text.peek()):
            yield from text.accept(_END)
            if (yield from text.accept(_START)):
                yield from text.accept("assistant")
            text.take()
            yield from text.span(SPACE)
            if reply.num_calls and not (yield from text.peek()):
                return
            if channel := (yield from _read_header(text)):
                if channel == "analysis":
                    yield from reply.read_reasoning(_END)
                    continue
                text.take()
            elif use and (yield from reply.read_calls(use)):
                continue
            yield from reply.read_content([_END])

    def rule(
        self, rules: Rules, use: ToolUse | None, must_call: bool, schema: Schema | None
    ) -> str:
        def header(channel: str) -> str:
            return rules.marker(f"{_CHANNEL}{channel}{_MESSAGE}")

        ended = f"{rules.up_to(_END)} {rules.marker(_NEXT)}"
        call = use.chat_format.calls_rule(rules, use.tools, use.several) if use else ""
        if schema is None:
            text = rules.terminal(f"/(?s:.*)/ & ~/(?s:.*){re.escape(_END)}(?s:.*)/")
        else:
            text = rules.schema(schema)
        if self.continued:
            return f"{rules.marker(_END + _NEXT)} {call}" if must_call else text
        thinking = f"({header('analysis')} {ended})?"
        if must_call:
            return f"{thinking} {call}"
        answers = [f"{header('final')} {text}", *([call] if use else [])]
        preamble = f"({header('commentary')} {ended})?" if schema is None else ""
        return f"{thinking} {preamble} {rules.either(answers)}"


class _Harmony(ChatFormat):
    def read_calls(self, text: Scanner, tools: Tools) -> Reading[None]:
        if has_channel := (yield from text.accept(_CHANNEL)):
            yield from text.expect(*_CHANNELS)
        yield from text.expect(_TO)
        name = yield from text.span(NAME)
        # The models sometimes name the channel on both sides of the recipient.
        if (yield from text.accept(_CHANNEL)) or not has_channel:
            yield from text.expect(*_CHANNELS)
        yield from _read_type(text)
        yield from text.expect(_MESSAGE)
        yield from read_named_call(text, name)
        yield from text.accept(_CALL)

    def write_calls(self, calls: Sequence[Call]) -> str:
        return (_CALL + _NEXT).join(
            f"{_CHANNEL}commentary {_TO}{name} {_TYPE}json{_MESSAGE}{arguments}"
            for name, arguments in calls
        )

    def calls_rule(self, rules: Rules, tools: Tools, several: bool) -> str:
        channel = rules.marker(f"{_CHANNEL}commentary")
        content_type = f'(" " | " "? {rules.marker(_TYPE)}) "json" {rules.marker(_MESSAGE)}'

        def call(name: str, schema: Schema) -> str:
            recipient = literal(f" {_TO}{name}")
            header = f"({channel} {recipient} | {recipient} {channel}) {content_type}"
            return f"{header} {rules.schema(schema)}"

        return rules.either(call(name, schema) for name, schema in tools.items())


HARMONY = _Harmony(name="harmony", sign=r"<\|channel\|>", handover=_CALL, layout=_Channels)


def _read_header(text: Scanner) -> Reading[str]:
    """The channel of a message that has no recipient. Of any other, nothing is read."""
    if (yield from text.accept(_CHANNEL)):
        channel = yield from text.accept(*_CHANNELS)
        yield from _read_type(text)
        is_cut_off = not (yield from text.peek())
        if is_cut_off or (channel and (yield from text.accept(_MESSAGE))):
            return channel or "final"
    text.position = 0
    return ""


def _read_type(text: Scanner) -> Reading[None]:
    yield from text.accept(_TYPE)
    yield from text.accept("json", "JSON", "code")
