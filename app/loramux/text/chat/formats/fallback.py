"""Ours, for templates that know no tools: `[{"name": "tide", "arguments": {"port": "Oban"}}]`."""

from loramux.text.chat.formats.json_calls import JsonCalls

FALLBACK = JsonCalls(name="fallback", sign="", bare_opener="[", prefers_bare=True)
