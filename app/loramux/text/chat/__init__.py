"""A chat, from a `Conversation` to its prompt, and from the reply's text to `events`.

In:  `traits` finds out what a template does, `prompt` renders the conversation so that nothing is
     dropped, and `plan` decides on a grammar, which `reply_grammar` writes.
Out: `reader` turns text into events, with `thinking` and one of the `formats`.

Nothing here knows an API dialect, and no dialect knows a format.
"""
