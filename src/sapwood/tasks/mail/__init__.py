"""The built-in world `mail`."""

from sapwood.tasks.mail.tools import Mail

__all__ = ["Mail"]
