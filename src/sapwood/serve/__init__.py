"""Training an agent that lives elsewhere, through an OpenAI-compatible endpoint."""

from sapwood.serve.serving import serve

__all__ = ["serve"]
