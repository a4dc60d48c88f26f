"""GRPO's credit rule: an episode is as good as its reward is above its group's."""

import math
import statistics
from collections.abc import Sequence

from sapwood.core.episode import Credited, Group

STD_EPSILON = 1e-6


def grpo(groups: Sequence[Group], *, divide_by_std: bool) -> list[Credited]:
    """Credit every scored episode. An unscored one is in neither the baseline nor the result."""
    credited: list[Credited] = []
    for group in groups:
        scored = [(episode, reward) for episode in group.episodes if (reward := episode.reward) is not None]
        advantages = centre([reward for _, reward in scored], divide_by_std=divide_by_std)
        credited += map(Credited, (episode for episode, _ in scored), advantages)
    return credited


def centre(rewards: Sequence[float], *, divide_by_std: bool) -> list[float]:
    if is_flat(rewards):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    scale = statistics.stdev(rewards) + STD_EPSILON if divide_by_std else 1.0
    return [(reward - mean) / scale for reward in rewards]


def is_flat(rewards: Sequence[float]) -> bool:
    """Whether rewards differ by rounding at most. Divided by its own deviation, that would be a signal."""
    return not rewards or math.isclose(min(rewards), max(rewards), rel_tol=1e-6, abs_tol=1e-9)
