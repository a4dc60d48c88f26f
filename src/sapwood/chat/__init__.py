"""Messages to tokens and back.

`template` renders and encodes messages, `transcript` keeps a conversation's exact tokens, and `calls` reads
and writes tool calls. `endpoint` is the client for a model behind an OpenAI-compatible server.
"""
