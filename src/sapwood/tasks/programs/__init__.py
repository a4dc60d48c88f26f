"""Absolute Zero's puzzles about programs."""

from sapwood.tasks.programs.team import Programs

__all__ = ["Programs"]
