import math

from sapwood.config.settings import LearnerSettings


def learning_rate(settings: LearnerSettings, step: int, steps: int) -> float:
    """The rate of a step, counted from 1. It is never zero, and keeps no state that a resume could lose."""
    assert settings.lr is not None
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    progress = (step - settings.warmup_steps - 1) / (steps - settings.warmup_steps)
    factor = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.lr * factor[settings.schedule]
