from sapwood.adapters.mcp.env import Mcp

__all__ = ["Mcp"]
