"""Granite 3: `<|tool_call|>[{"name": "tide", "arguments": {"port": "Oban"}}]`."""

from loramux.text.chat.formats.json_calls import JsonCalls

GRANITE = JsonCalls(name="granite", sign=r"<\|tool_call\|>", opener="<|tool_call|>")
