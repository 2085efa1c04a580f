"""A conversation's prompt. What the request sends reaches it, or the request is refused."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

from loramux.errors import RequestError
from loramux.text.chat.events import Call
from loramux.text.chat.formats import FORMATS_BY_NAME
from loramux.text.chat.formats.fallback import FALLBACK
from loramux.text.chat.history import fit_history, fit_system_messages
from loramux.text.chat.traits import Traits, find_traits
from loramux.text.conversation import EFFORTS, Conversation
from loramux.text.messages import (
    SYSTEM_ROLES,
    Message,
    fill_tool,
    tools_in_system_message,
    whole_text,
)
from loramux.text.tokenizer import Tokenizer


def traits_for(conversation: Conversation, tokenizer: Tokenizer) -> Traits:
    """Those of the template that it uses. The first call for a template renders 20 samples."""
    template = tokenizer.choose_template(with_tools=bool(conversation.shown_tools))
    special_tokens = tuple((name, str(text)) for name, text in tokenizer.special_tokens.items())
    traits = find_traits(template, special_tokens, tokenizer.trusted_templates)
    if conversation.chat_format:
        return dataclasses.replace(traits, chat_format=FORMATS_BY_NAME[conversation.chat_format])
    return traits


def render_prompt(conversation: Conversation, tokenizer: Tokenizer) -> str:
    variables = dict(conversation.template_variables)
    if "messages" in variables or "self" in variables:
        raise RequestError("That name is reserved in a chat template", "chat_template_kwargs")
    continued = variables["continue_final_message"] = conversation.continue_final_message
    variables.setdefault(
        "add_generation_prompt", conversation.add_generation_prompt and not continued
    )
    if conversation.verbosity:
        variables.setdefault("verbosity", conversation.verbosity)
    if effort := conversation.reasoning_effort:
        variables = _switch_thinking(effort, traits_for(conversation, tokenizer)) | variables

    messages, tools = list(conversation.messages), conversation.shown_tools
    if "developer" not in tokenizer.choose_template(with_tools=bool(tools)):
        messages = [_developer_as_system(message) for message in messages]
    if any("tool_calls" in each or each["role"] == "tool" for each in messages):
        messages = fit_history(messages, traits_for(conversation, tokenizer))
    if any(each["role"] in SYSTEM_ROLES for each in messages[1:]):
        messages = fit_system_messages(messages, traits_for(conversation, tokenizer))
    if tools:
        traits = traits_for(conversation, tokenizer)
        variables["tools"] = tools
        if traits.tools_from == "system_message":
            messages = tools_in_system_message(messages, tools)
        elif traits.tools_from is None:
            described = _describe_tools(tools, traits) + whole_text(messages[0])
            messages[0] = messages[0] | {"content": described}
    prompt = tokenizer.render_chat(messages, **variables)
    _check_shown(conversation, prompt)
    return prompt


def _switch_thinking(effort: str, traits: Traits) -> dict[str, Any]:
    """Every switch that templates have, since each ignores the others'."""
    is_on = effort != "none"
    switches: dict[str, Any] = {"enable_thinking": is_on, "thinking": is_on}
    if levels := [each for each in reversed(traits.efforts) if each != "none" or not is_on]:
        # The nearest that it takes, and of two the higher.
        wanted = EFFORTS.index(effort)
        switches["reasoning_effort"] = min(levels, key=lambda x: abs(EFFORTS.index(x) - wanted))
    return switches


def _developer_as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


def _describe_tools(tools: Sequence[dict[str, Any]], traits: Traits) -> str:
    lines = [json.dumps(fill_tool(tool)["function"], ensure_ascii=False) for tool in tools]
    example = '[{"name": ..., "arguments": {...}}]'
    if traits.chat_format not in (None, FALLBACK):
        assert traits.chat_format
        example = traits.chat_format.write_calls([Call("NAME", '{"KEY": "VALUE"}')])
    return "\n".join(["You can call these tools:", *lines, f"To call them, answer {example}.\n\n"])


def _check_shown(conversation: Conversation, prompt: str) -> None:
    """Traits come from samples, and a template may treat this chat differently.

    Templates escape and trim, so what is sought is the longest word of each tool's name, of the
    result that the model is to answer, and of whatever a user sent in place of `content`.
    """
    sought = [
        (each["function"]["name"], f"the tool {each['function']['name']!r}", "tools")
        for each in conversation.shown_tools
    ]
    if (last := conversation.messages[-1])["role"] == "tool":
        sought.append((whole_text(last)[:1000], "the last tool result", "messages"))
    for message in conversation.messages:
        if message["role"] == "user" and "content" not in message:  # misspelt, or another API's
            for name in message.keys() - {"role", "name"}:
                what = f"the field {name!r:.100} of a message without `content`"
                sought.append((str(message[name])[:1000], what, "messages"))
    for text, what, param in sought:
        if max(re.findall(r"[a-zA-Z0-9]+", text), key=len, default="") not in prompt:
            raise RequestError(f"This model's chat template leaves {what} out of the prompt", param)
