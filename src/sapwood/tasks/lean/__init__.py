"""Theorem proving in Lean 4."""

from sapwood.tasks.lean.env import Lean

__all__ = ["Lean"]
