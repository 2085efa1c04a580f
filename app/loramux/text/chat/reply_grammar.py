"""The shapes that a reply can be held to. Each function gives an expression in Lark."""

import re

from loramux.errors import RequestError
from loramux.text.chat.reader import ToolUse
from loramux.text.chat.thinking import THOUGHTS, Thought
from loramux.text.grammar import Rules, Schema

_BARE_CALLS = {"{": r"\{", "[": r"\[\s*\{"}
"""How calls begin, by their bare opener."""


def calls(rules: Rules, use: ToolUse) -> str:
    chat_format = use.chat_format
    opener = "" if chat_format.prefers_bare and use.bare_opener else chat_format.opener
    return f"{rules.marker(opener)} {chat_format.calls_rule(rules, use.tools, use.several)}"


def calls_or_document(rules: Rules, use: ToolUse, schema: Schema) -> str:
    if use.bare_opener and schema.get("type") == "array":
        raise RequestError(
            "This model's calls are a JSON list, so beside tools its response_format cannot be one",
            "response_format",
        )
    return rules.either([calls(rules, use), rules.schema(schema)])


def text_then_any_calls(rules: Rules, use: ToolUse) -> str:
    """The model is free until it opens a call.

    Its text may not begin as a bare call or a thought does: the reader would find calls there that
    no schema had held.
    """
    chat_format = use.chat_format
    starts = [re.escape(thought.opener) for thought in THOUGHTS]
    starts += [_BARE_CALLS[use.bare_opener]] if use.bare_opener else []
    text = rules.terminal(rf"/(?s:.*)/ & ~/\s*({'|'.join(starts)})(?s:.*)/")
    rest = rules.either([chat_format.calls_rule(rules, use.tools, use.several)])
    answers = [text]
    if chat_format.opener:
        answers.append(f"{rules.up_to(chat_format.opener, text)} {rest}")
    if use.bare_opener:
        answers.append(rest)
    return rules.either(answers)


def after_thought(rules: Rules, thought: Thought, answer: str) -> str:
    return rf"{rules.up_to(thought.closer)} /\n{{1,2}}/? {answer}"


def after_any_thought(rules: Rules, thought: Thought, answer: str) -> str:
    answer = rules.either([answer])
    thinking_first = f"{rules.marker(thought.opener)} {after_thought(rules, thought, answer)}"
    return rules.either([thinking_first, answer])
