"""Coding tasks with hidden tests, made from a Python repository."""

from sapwood.forge.forging import forge
from sapwood.forge.report import Dropped, ForgeReport

__all__ = ["Dropped", "ForgeReport", "forge"]
