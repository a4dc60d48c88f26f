"""Visual grounding: finding a thing in a picture."""

from sapwood.tasks.grounding.env import Grounding

__all__ = ["Grounding"]
