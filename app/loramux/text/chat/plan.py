"""What a reply may be: the grammar that holds the model to the request, and how to read it."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from loramux.errors import RequestError
from loramux.sampling import SamplingParams
from loramux.text.chat.formats import FORMATS
from loramux.text.chat.formats.fallback import FALLBACK
from loramux.text.chat.formats.interface import ANY_ARGUMENTS, ToolUse
from loramux.text.chat.layout import Layout, ThoughtThenAnswer
from loramux.text.chat.prompt import render_prompt, traits_for
from loramux.text.chat.reader import ReplyReader
from loramux.text.chat.thinking import find_open_thought
from loramux.text.chat.traits import Traits
from loramux.text.conversation import Conversation
from loramux.text.grammar import Grammar, Rules, split_markers
from loramux.text.messages import NO_PARAMETERS, whole_text
from loramux.text.schemas import Schema
from loramux.text.tokenizer import Tokenizer
from loramux.text.transcript import TextOptions


@dataclass(frozen=True)
class ChatPlan:
    prompt: str
    layout: Layout
    tool_use: ToolUse | None
    grammar: Grammar | None
    stop_token_ids: tuple[int, ...]
    """Besides the model's own."""

    def new_reader(self) -> ReplyReader:
        return ReplyReader(functools.partial(self.layout.read, use=self.tool_use))

    def with_stops(self, params: SamplingParams) -> SamplingParams:
        if params.ignore_eos:
            return params
        stops = (*params.stop_token_ids, *self.stop_token_ids)
        return params.model_copy(update={"stop_token_ids": stops})

    def keeping_markers(self, options: TextOptions) -> TextOptions:
        """`options`, with the special tokens that the reader looks for left in the text."""
        of_calls = self.tool_use.chat_format.markers if self.tool_use else frozenset()
        pieces = map(split_markers, self.layout.markers | of_calls)
        return replace(options, kept_tokens=frozenset[str]().union(*pieces))


def plan_chat(conversation: Conversation, tokenizer: Tokenizer) -> ChatPlan:
    """This renders templates, so it belongs in a thread. Raises `RequestError`."""
    traits = traits_for(conversation, tokenizer)
    use = _plan_tool_use(conversation, traits)
    prompt = render_prompt(conversation, tokenizer)
    layout = _plan_layout(conversation, traits, prompt)
    rules = Rules(tokenizer.vocabulary, "tools" if use else "response_format")
    start = _reply_rule(rules, conversation, layout, use)
    # Not every generation config lists this token, and past it a model invents its own results.
    marker_ids = tokenizer.vocabulary.marker_ids if tokenizer.vocabulary else {}
    handover = marker_ids.get(use.chat_format.handover) if use else None
    return ChatPlan(
        prompt,
        layout,
        use,
        grammar=None if start is None else rules.grammar(start),
        stop_token_ids=() if handover is None else (handover,),
    )


def _plan_tool_use(conversation: Conversation, traits: Traits) -> ToolUse | None:
    choice, allowed = conversation.tool_choice, conversation.allowed_tools
    functions = {tool["function"]["name"]: tool["function"] for tool in conversation.tools}
    if (choice == "required" and not functions) or not functions.keys() >= (allowed or set()):
        raise RequestError("tool_choice asks for a tool that is not among `tools`", "tool_choice")
    if not conversation.shown_tools:
        return None
    if traits.chat_format is None and choice == "auto":
        raise RequestError(
            "tool_choice 'auto' needs to read the model's calls, and its chat template asks for "
            f"none of these formats: {', '.join(each.name for each in FORMATS)}. 'required' and a "
            "named tool work with any model",
            "tool_choice",
        )
    return ToolUse(
        chat_format=traits.chat_format or FALLBACK,
        tools={
            name: _parameters(function)
            for name, function in functions.items()
            if allowed is None or name in allowed
        },
        several=conversation.parallel_tool_calls,
        beside_schema=choice == "auto" and conversation.response_schema is not None,
    )


def _parameters(function: dict[str, Any]) -> Schema:
    return {"type": "object", **function.get("parameters", NO_PARAMETERS)}


def _plan_layout(conversation: Conversation, traits: Traits, prompt: str) -> Layout:
    continued, thought = conversation.continue_final_message, traits.thought
    is_over = continued or (thought is not None and prompt.rstrip().endswith(thought.closer))
    kind = (traits.chat_format or FALLBACK).layout or ThoughtThenAnswer
    return kind(
        continued=continued,
        open_thought=find_open_thought(prompt, whole_text(conversation.messages[-1]) * continued),
        possible_thought=None if is_over or conversation.reasoning_effort == "none" else thought,
    )


def _reply_rule(
    rules: Rules, conversation: Conversation, layout: Layout, use: ToolUse | None
) -> str | None:
    """None if the model may write anything."""
    schema, strict = conversation.response_schema, conversation.strict_tools
    must_call = conversation.tool_choice == "required"
    limits_calls = use and (must_call or strict or conversation.allowed_tools is not None)
    if schema is None and not limits_calls:
        return None
    if use and not must_call:
        held = {name: use.tools[name] if name in strict else ANY_ARGUMENTS for name in use.tools}
        use = replace(use, tools=held)
    return layout.rule(rules, use, must_call, schema)
