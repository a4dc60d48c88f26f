from sapwood.tasks.lean.env import Lean

__all__ = ["Lean"]
