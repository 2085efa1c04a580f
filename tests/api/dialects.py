"""One chat with tools, as Chat Completions spells it, for the other dialects to be held to."""

from tests.api.scripted import last_prompt, saying
from tests.api.test_chat import SCHEMA

ORDER = {"name": "order", "description": "Orders one", "parameters": SCHEMA}
ARGUMENTS = '{"size": "é"}'
CALL = f'<tool_call>\n{{"name": "order", "arguments": {ARGUMENTS}}}\n</tool_call>'
THOUGHT = "<think>\nWhy?\n</think>"
THINKS_AND_CALLS = f"{THOUGHT}\n\nSure.{CALL}\n{CALL}"
BROKEN_CALL = 'Sure.<tool_call>{"name": "order", "arguments": {"size": oops}}</tool_call>'

_CALLS = [
    {"id": each, "type": "function", "function": {"name": "order", "arguments": ARGUMENTS}}
    for each in "12"
]
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Two, please"},
    {"role": "assistant", "reasoning_content": "Why?", "content": "Sure.", "tool_calls": _CALLS},
    {"role": "tool", "tool_call_id": "1", "content": "Done"},
    {"role": "tool", "tool_call_id": "2", "content": "Error: sold out"},
]
"""After `THINKS_AND_CALLS`."""


def prompt_of_chat(server, messages=HISTORY, **options):
    options = {"tools": [{"type": "function", "function": ORDER}], **options}
    saying(server, "").chat.completions.create(model="qwen3", messages=messages, **options)
    return last_prompt(server)


def count_tokens(server, text):
    return len(server.tokenizer.encode(text, add_special_tokens=False))
