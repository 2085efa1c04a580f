"""A chat request, whichever API it came through: its prompt, and what its reply may be.

An API dialect builds a `Conversation`. From there on nothing depends on the dialect.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from loramux.errors import RequestError
from loramux.text import grammar
from loramux.text.grammar import Grammar, Schema
from loramux.text.messages import NO_PARAMETERS, Message, append_text, fill_tool, whole_text
from loramux.text.tokenizer import Tokenizer
from loramux.text.tool_calls import FORCED, ToolUse, find_call_format
from loramux.text.transcript import TextOptions


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """Messages and tools are in transformers' layout, with their fields in the order sent."""

    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    required_tool: str | None = None
    """With `required`, the one tool to call."""
    parallel_tool_calls: bool = True
    response_schema: Schema | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ReplyPlan:
    """What holds the model to the request, and how to find calls in what it writes."""

    grammar: Grammar | None
    tool_use: ToolUse | None = None

    def keeping_markers(self, options: TextOptions) -> TextOptions:
        """`options`, with the special tokens that mark calls left in the text."""
        if self.tool_use is None:
            return options
        return replace(options, kept_tokens=self.tool_use.call_format.markers)


def plan_reply(conversation: Conversation, tokenizer: Tokenizer) -> ReplyPlan:
    choice, schema = conversation.tool_choice, conversation.response_schema
    functions = [tool["function"] for tool in conversation.tools]
    if choice == "none" or (choice == "auto" and not functions):
        return ReplyPlan(None if schema is None else grammar.for_schema(schema))
    if conversation.required_tool is not None:
        functions = [each for each in functions if each["name"] == conversation.required_tool]
    if not functions:
        raise RequestError("tool_choice asks for a tool that is not among `tools`", "tool_choice")
    if schema is not None:
        raise RequestError("With response_format, tool_choice must be 'none'", "tool_choice")

    names = frozenset(function["name"] for function in functions)
    several = conversation.parallel_tool_calls and conversation.required_tool is None
    if choice == "required":
        parameters = [(each["name"], each.get("parameters", NO_PARAMETERS)) for each in functions]
        return ReplyPlan(
            grammar.for_tool_calls(parameters, several), ToolUse(names, FORCED, several)
        )
    if any(function.get("strict") for function in functions):
        raise RequestError("A strict tool needs tool_choice 'required' or a named tool", "tools")
    call_format = find_call_format(tokenizer.choose_template(with_tools=True))
    return ReplyPlan(None, ToolUse(names, call_format, several))


def render_prompt(conversation: Conversation, tokenizer: Tokenizer) -> str:
    """What the chat template gives. Tools and calls that it would drop go into the messages."""
    variables = dict(conversation.template_variables)
    if "messages" in variables or "self" in variables:
        raise RequestError("That name is reserved in a chat template", "chat_template_kwargs")
    continued = variables["continue_final_message"] = conversation.continue_final_message
    variables.setdefault(
        "add_generation_prompt", conversation.add_generation_prompt and not continued
    )

    messages = list(conversation.messages)
    tools = [] if conversation.tool_choice == "none" else list(conversation.tools)
    template = tokenizer.choose_template(with_tools=bool(tools))
    if "developer" not in template:
        messages = [_developer_as_system(message) for message in messages]
    if "tool_calls" not in template:
        messages = [_calls_as_text(message) for message in messages]
    if tools and re.search(r"\btools\b", template):
        variables["tools"] = tools
    elif tools:
        messages[0] = messages[0] | {"content": _describe_tools(tools) + whole_text(messages[0])}
    return tokenizer.render_chat(messages, **variables)


def _developer_as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


def _calls_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        {"name": call["function"]["name"], "arguments": call["function"].get("arguments", {})}
        for call in message["tool_calls"]
    ]
    others = {name: value for name, value in message.items() if name != "tool_calls"}
    return append_text(others, json.dumps(calls, ensure_ascii=False))


def _describe_tools(tools: Sequence[dict[str, Any]]) -> str:
    lines = [json.dumps(fill_tool(tool)["function"], ensure_ascii=False) for tool in tools]
    how = 'To call them, answer [{"name": ..., "arguments": {...}}].'
    return "\n".join(["You can call these tools:", *lines, how, "", ""])
