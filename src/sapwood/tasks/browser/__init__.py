"""The web tasks of MiniWoB++."""

from sapwood.tasks.browser.env import Browser

__all__ = ["Browser"]
