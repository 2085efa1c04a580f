"""Between text and tokens, for the server and for `LLM` alike.

In:  `conversation` -> `chat_template` -> `tokenizer`, with a `grammar` for structured output.
Out: `transcript`, over `detokenizer` and `stop_strings`, and then `tool_calls`.
"""
