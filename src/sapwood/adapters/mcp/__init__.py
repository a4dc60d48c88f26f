"""The tools of a Model Context Protocol server."""

from sapwood.adapters.mcp.env import Mcp

__all__ = ["Mcp"]
