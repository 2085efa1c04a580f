"""Hermes, Qwen 2.5 and 3, Granite 4 and SmolLM3.

<tool_call>
{"name": "tide", "arguments": {"port": "Oban"}}
</tool_call>
"""

from loramux.text.chat.formats.json_calls import JsonCalls

HERMES = JsonCalls(
    name="hermes",
    sign=r"\A(?!.*<arg_key>).*<tool_call>",  # GLM has the same tags, with no JSON between them
    opener="<tool_call>",
    before="\n",
    between=None,
    after="\n",
    closer="</tool_call>",
)
