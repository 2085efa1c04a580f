"""Llama 3.1 and later: `{"name": "tide", "parameters": {"port": "Oban"}}`."""

from loramux.text.chat.formats.json_calls import JsonCalls

LLAMA3 = JsonCalls(
    name="llama3",
    sign="ipython",  # the role of a tool's result
    opener="<|python_tag|>",
    bare_opener="{",
    prefers_bare=True,
    before="",
    between="; ",
    after="",
    arguments_key="parameters",
)
