"""Phi-4-mini: `<|tool_call|>[{"name": "tide", "arguments": {"port": "Oban"}}]<|/tool_call|>`."""

from loramux.text.chat.formats.json_calls import JsonCalls

PHI = JsonCalls(
    name="phi",
    sign=r"<\|/tool\|>",  # its template writes no calls, but ends the list of tools with this
    opener="<|tool_call|>",
    bare_opener="[",
    closer="<|/tool_call|>",
)
