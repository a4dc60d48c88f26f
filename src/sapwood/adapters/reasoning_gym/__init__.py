from sapwood.adapters.reasoning_gym.env import ReasoningGym

__all__ = ["ReasoningGym"]
