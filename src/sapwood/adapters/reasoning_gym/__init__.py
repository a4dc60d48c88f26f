"""The data sets of the package `reasoning-gym`."""

from sapwood.adapters.reasoning_gym.env import ReasoningGym

__all__ = ["ReasoningGym"]
