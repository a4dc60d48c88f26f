from sapwood.tasks.grounding.env import Grounding

__all__ = ["Grounding"]
