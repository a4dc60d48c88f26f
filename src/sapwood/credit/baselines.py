"""Comparing rewards with each other, which most credit rules come down to."""

import itertools
import math
import statistics
from collections.abc import Hashable, Mapping, Sequence

from sapwood.config.algorithms import Singleton
from sapwood.core.episode import Credited, Episode
from sapwood.stats.rewards import is_flat

STD_EPSILON = 1e-6


def centre(
    rewards: Sequence[float], *, divide_by_std: bool, singleton: Singleton = "zero", ddof: int = 1
) -> list[float]:
    if len(rewards) == 1 and singleton == "raw":  # as verl has it: a mean of 0 and a deviation of 1
        return [rewards[0] / (1 + STD_EPSILON * divide_by_std)]
    if is_flat(rewards):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    deviation = math.sqrt(math.fsum((reward - mean) ** 2 for reward in rewards) / (len(rewards) - ddof))
    return [(reward - mean) / (deviation + STD_EPSILON if divide_by_std else 1.0) for reward in rewards]


def centre_within(
    keys: Sequence[Hashable], rewards: Sequence[float], *, divide_by_std: bool, singleton: Singleton = "zero"
) -> list[float]:
    """Each reward against those that have its key."""
    members: dict[Hashable, list[float]] = {}
    for key, reward in zip(keys, rewards, strict=True):
        members.setdefault(key, []).append(reward)
    centred = {
        key: iter(centre(alike, divide_by_std=divide_by_std, singleton=singleton))
        for key, alike in members.items()
    }
    return [next(centred[key]) for key in keys]


def centre_apart(
    rows: Sequence[Mapping[str, float]], weights: Mapping[str, float], *, divide_by_std: bool
) -> list[float]:
    """Each channel against itself. Its weight counts after that, where no deviation can cancel it."""
    totals = centre([row.get("success", 0.0) for row in rows], divide_by_std=divide_by_std)
    for name in sorted(set[str]().union(*rows) - {"success"}):
        scores = centre([row.get(name, 0.0) for row in rows], divide_by_std=True, ddof=0)
        weight = abs(weights.get(name, 1.0))  # its sign is in the rewards already
        totals = [total + weight * score for total, score in zip(totals, scores, strict=True)]
    return totals


def discounted(rewards: Sequence[float], factor: float) -> list[float]:
    """For each place, the sum from there on."""
    returns, later = [], 0.0
    for reward in reversed(rewards):
        returns.append(later := reward + factor * later)
    return returns[::-1]


def handed_back(episodes: Sequence[Episode], turn_advantages: Sequence[float]) -> list[Credited]:
    """From the advantages of all the episodes' turns, end to end."""
    rest = iter(turn_advantages)
    return [Credited.by_turn(one, list(itertools.islice(rest, len(one.turns)))) for one in episodes]
