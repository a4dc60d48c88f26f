"""Which version of a harness is best, and which becomes the next parent."""

import math
import random
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from sapwood.config.evolve import Strategy
from sapwood.runs.archive import Scores
from sapwood.stats.gate import floor_of

# For each version's id, oldest first, the scores of its attempts at each ranking task.
VersionScores = Mapping[int, Sequence[Scores]]


def lower_bound(scores: Sequence[Scores], caution: float) -> float:
    """Return the mean less `caution` standard errors, within each task as in HSI, and then over the tasks."""
    task_bounds = [_lowered_mean(attempts, caution) for attempts in map(_known, scores) if attempts]
    return _lowered_mean(task_bounds, caution) if task_bounds else -math.inf


def task_means(scores: Sequence[Scores]) -> list[float | None]:
    """Return the mean at each task, or None for one that was never scored."""
    return [fmean(attempts) if attempts else None for attempts in map(_known, scores)]


def best_first(versions: VersionScores, caution: float) -> list[int]:
    """Order versions by their lower bound. Of equals the oldest is first, since it has the fewest edits."""
    return sorted(versions, key=lambda version: -lower_bound(versions[version], caution))


def pick_parent(versions: VersionScores, strategy: Strategy, rng: random.Random) -> int:
    """Choose the version that the next round edits, as `strategy.parents` says."""
    if strategy.parents == "first":
        return next(iter(versions))
    if strategy.parents == "newest":
        return list(versions)[-1]
    if strategy.parents == "pareto":
        wins = pareto_wins(versions)
        if wins:
            return rng.choices(list(wins), weights=list(wins.values()))[0]
    return best_first(versions, strategy.caution)[0]


def pareto_wins(versions: VersionScores) -> dict[int, int]:
    """Count the tasks on which each version is best, and leave out dominated versions, as GEPA does."""
    means = {version: task_means(scores) for version, scores in versions.items()}
    floor = floor_of(mean for row in means.values() for mean in row if mean is not None)
    table = {version: [floor if mean is None else mean for mean in row] for version, row in means.items()}

    # A task's front is the set of versions that tie for its best score.
    fronts = [
        {version for version, score in zip(table, column, strict=True) if score == max(column)}
        for column in zip(*table.values(), strict=True)
    ]
    # From the worst up, and of equals the newest first, a version goes if it shares all of its wins.
    for version in sorted(table, key=lambda version: (sum(table[version]), -version)):
        if all(len(front) > 1 for front in fronts if version in front):
            fronts = [front - {version} for front in fronts]

    wins = {version: sum(version in front for front in fronts) for version in table}
    return {version: count for version, count in wins.items() if count}


def _known(attempts: Scores) -> list[float]:
    return [score for score in attempts if score is not None]


def _lowered_mean(values: Sequence[float], caution: float) -> float:
    if len(values) < 2:  # there is no deviation to measure
        return fmean(values)
    return fmean(values) - caution * stdev(values) / math.sqrt(len(values))
