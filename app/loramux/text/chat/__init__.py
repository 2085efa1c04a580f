"""A chat, from a `Conversation` to its prompt, and from the reply's text to `events`.

In:  `traits` finds out what a template does, `prompt` renders the conversation so that nothing is
     dropped, and `plan` decides on a grammar.
Out: `reader` turns text into events.

One of the `formats` knows how the model writes calls, and a `layout` where in a reply they and the
`thinking` stand. Each both reads its part and writes its grammar.

Nothing here knows an API dialect, and no dialect knows a format.
"""
