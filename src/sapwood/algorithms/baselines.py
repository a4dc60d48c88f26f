"""Subtracting a baseline from rewards, which is what most advantage estimators come down to."""

import itertools
import math
import statistics
from collections.abc import Hashable, Sequence

from sapwood.algorithms.options import Singleton
from sapwood.core.episode import Credited, Episode, Turn
from sapwood.stats.rewards import is_flat

STD_EPSILON = 1e-6


def normalise(
    rewards: Sequence[float], *, divide_by_std: bool, singleton: Singleton = "zero", ddof: int = 1
) -> list[float]:
    """Return each reward minus their mean, and divided by their standard deviation if asked."""
    if len(rewards) == 1 and singleton == "raw":
        # verl gives a lone reward a mean of 0 and a standard deviation of 1.
        scale = 1 + STD_EPSILON if divide_by_std else 1.0
        return [rewards[0] / scale]
    if is_flat(rewards):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    variance = math.fsum((reward - mean) ** 2 for reward in rewards) / (len(rewards) - ddof)
    scale = math.sqrt(variance) + STD_EPSILON if divide_by_std else 1.0
    return [(reward - mean) / scale for reward in rewards]


def normalise_within(
    keys: Sequence[Hashable], rewards: Sequence[float], *, divide_by_std: bool, singleton: Singleton = "zero"
) -> list[float]:
    """Centre each reward among those that have the same key, and keep their order."""
    rewards_by_key: dict[Hashable, list[float]] = {}
    for key, reward in zip(keys, rewards, strict=True):
        rewards_by_key.setdefault(key, []).append(reward)
    normalised = {
        key: iter(normalise(members, divide_by_std=divide_by_std, singleton=singleton))
        for key, members in rewards_by_key.items()
    }
    return [next(normalised[key]) for key in keys]


def discounted(rewards: Sequence[float], factor: float) -> list[float]:
    """Return, for each position, the discounted sum of the rewards from there on."""
    returns = []
    total = 0.0
    for reward in reversed(rewards):
        total = reward + factor * total
        returns.append(total)
    return returns[::-1]


def penalised(rewards: Sequence[float], turns: Sequence[Turn], penalty: float) -> list[float]:
    """Return each turn's reward, minus `penalty` where its action was malformed or invalid."""
    return [reward - penalty if turn.is_bad else reward for reward, turn in zip(rewards, turns, strict=True)]


def for_each_turn(episodes: Sequence[Episode], values: Sequence[float]) -> list[float]:
    """Repeat each episode's value once for each of its turns."""
    return [value for episode, value in zip(episodes, values, strict=True) for _ in episode.turns]


def moving_average(previous: float, value: float, decay: float) -> float:
    return value + decay * (previous - value)


def credit_turns(episodes: Sequence[Episode], turn_advantages: Sequence[float]) -> list[Credited]:
    """Hand each episode its share of `turn_advantages`, which covers all their turns in order."""
    remaining = iter(turn_advantages)
    credited = []
    for episode in episodes:
        advantages = list(itertools.islice(remaining, len(episode.turns)))
        credited.append(Credited.by_turn(episode, advantages))
    return credited
