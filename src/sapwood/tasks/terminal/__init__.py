"""Tasks in a shell, in Sapwood's own layout or in Harbor's."""

from sapwood.tasks.terminal.env import Terminal

__all__ = ["Terminal"]
