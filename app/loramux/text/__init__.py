"""Between text and tokens, for the server and for `LLM` alike.

In:  `chat_template` -> `tokenizer`, with a `grammar` for structured output.
Out: `transcript`, over `detokenizer` and `stop_strings`.

`chat/` wraps both for a `conversation`, with its tools and its reasoning.
"""
