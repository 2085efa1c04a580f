"""What a reply may be: the grammar that holds the model to the request, and how to read it."""

from dataclasses import dataclass, replace
from typing import Any

from loramux.errors import RequestError
from loramux.text.chat import reply_grammar
from loramux.text.chat.formats import FORMATS
from loramux.text.chat.formats.fallback import FALLBACK
from loramux.text.chat.prompt import render_prompt, traits_for
from loramux.text.chat.reader import ReplyReader, ToolUse
from loramux.text.chat.thinking import THOUGHT_MARKERS, Thought, find_open_thought
from loramux.text.conversation import Conversation
from loramux.text.grammar import Grammar, Rules, Schema
from loramux.text.messages import NO_PARAMETERS, whole_text
from loramux.text.tokenizer import Tokenizer
from loramux.text.transcript import TextOptions


@dataclass(frozen=True)
class ChatPlan:
    prompt: str
    grammar: Grammar | None
    tool_use: ToolUse | None
    open_thought: Thought | None

    def new_reader(self) -> ReplyReader:
        return ReplyReader(self.tool_use, self.open_thought)

    def keeping_markers(self, options: TextOptions) -> TextOptions:
        """`options`, with the special tokens that the reader looks for left in the text."""
        of_calls = self.tool_use.chat_format.markers if self.tool_use else frozenset()
        return replace(options, kept_tokens=THOUGHT_MARKERS | of_calls)


def plan_chat(conversation: Conversation, tokenizer: Tokenizer) -> ChatPlan:
    """This renders templates, so it belongs in a thread. Raises `RequestError`."""
    use = _plan_tool_use(conversation, tokenizer)
    prompt = render_prompt(conversation, tokenizer)
    continued = conversation.continue_final_message
    open_thought = find_open_thought(prompt, whole_text(conversation.messages[-1]) * continued)

    rules = Rules(tokenizer.vocabulary, "tools" if use else "response_format")
    answer = _answer_rule(rules, conversation, use)
    if answer is None:
        return ChatPlan(prompt, None, use, open_thought)
    if open_thought:
        answer = reply_grammar.after_thought(rules, open_thought, answer)
    elif not continued and (thought := traits_for(conversation, tokenizer).thought):
        is_switched_off = prompt.rstrip().endswith(thought.closer)
        if not is_switched_off and conversation.reasoning_effort != "none":
            answer = reply_grammar.after_any_thought(rules, thought, answer)
    return ChatPlan(prompt, rules.grammar(answer), use, open_thought)


def _plan_tool_use(conversation: Conversation, tokenizer: Tokenizer) -> ToolUse | None:
    choice, allowed = conversation.tool_choice, conversation.allowed_tools
    functions = {tool["function"]["name"]: tool["function"] for tool in conversation.tools}
    if (choice == "required" and not functions) or not functions.keys() >= (allowed or set()):
        raise RequestError("tool_choice asks for a tool that is not among `tools`", "tool_choice")
    if not conversation.shown_tools:
        return None
    chat_format = traits_for(conversation, tokenizer).chat_format
    if chat_format is None and choice == "auto":
        raise RequestError(
            "tool_choice 'auto' needs to read the model's calls, and its chat template asks for "
            f"none of these formats: {', '.join(each.name for each in FORMATS)}. 'required' and a "
            "named tool work with any model",
            "tool_choice",
        )
    return ToolUse(
        chat_format=chat_format or FALLBACK,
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


def _answer_rule(rules: Rules, conversation: Conversation, use: ToolUse | None) -> str | None:
    """None if the model may write anything."""
    schema, strict = conversation.response_schema, conversation.strict_tools
    if use is None:
        return None if schema is None else rules.schema(schema)
    if conversation.tool_choice == "required":
        return reply_grammar.calls(rules, use)
    held = {
        name: each if name in strict else {"type": "object"} for name, each in use.tools.items()
    }
    use = replace(use, tools=held)
    if schema is not None:
        return reply_grammar.calls_or_document(rules, use, schema)
    if strict or conversation.allowed_tools is not None:
        return reply_grammar.text_then_any_calls(rules, use)
    return None
