"""Messages to tokens and back.

`template` renders and encodes messages, `transcript` keeps a conversation's exact tokens, and `calls` reads
and writes tool calls. `native` finds a template's conventions, by which `entries` hands it past replies.
`endpoint` is the client for a model behind an OpenAI-compatible server.
"""
