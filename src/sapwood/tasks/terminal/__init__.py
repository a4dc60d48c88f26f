from sapwood.tasks.terminal.env import Terminal

__all__ = ["Terminal"]
