"""The learning rate's schedule."""

import math

from sapwood.config.settings import LearnerSettings


def learning_rate(settings: LearnerSettings, step: int, steps: int) -> float:
    """Return the rate of a step, counted from 1. It is never zero, and has no state for a resume to lose."""
    assert settings.lr is not None
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    # The decay starts at the full rate, and would reach zero one step after the last.
    progress = (step - settings.warmup_steps - 1) / (steps - settings.warmup_steps)
    factor = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.lr * factor[settings.schedule]
