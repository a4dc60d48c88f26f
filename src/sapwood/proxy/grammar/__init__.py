"""Holding a reply to a required call or a JSON schema.

`replies` writes a request's grammar, in which `calls` has each tool's part. llguidance compiles it, and
`decoding` samples under its masks.
"""
