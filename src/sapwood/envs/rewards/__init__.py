"""A user's reward functions, called as the framework that they were written for calls them."""

from sapwood.envs.rewards.functions import Rewards
from sapwood.envs.rewards.inputs import Reply

__all__ = ["Reply", "Rewards"]
