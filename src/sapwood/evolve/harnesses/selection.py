"""Which version of a harness is best, and which becomes the next parent."""

import math
import random
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from sapwood.config.evolve import Strategy
from sapwood.runs.archive import Scores
from sapwood.stats.gate import floor_of

Versions = Mapping[int, Sequence[Scores]]  # the tries at each ranking task, by id, the oldest first


def bound(scores: Sequence[Scores], caution: float) -> float:
    """The mean less `caution` standard errors: over each task's tries as in HSI, and then over the tasks."""

    def lowered(values: Sequence[float]) -> float:
        return fmean(values) - (caution * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0)

    tasks = [lowered(known) for tries in scores if (known := [one for one in tries if one is not None])]
    return lowered(tasks) if tasks else -math.inf


def means(scores: Sequence[Scores]) -> list[float | None]:
    return [
        fmean(known) if (known := [one for one in tries if one is not None]) else None for tries in scores
    ]


def ranked(versions: Versions, caution: float) -> list[int]:
    """The best first. Of equals the oldest, which has the fewest edits."""
    return sorted(versions, key=lambda one: -bound(versions[one], caution))


def pick_parent(versions: Versions, strategy: Strategy, rng: random.Random) -> int:
    if strategy.parents == "pareto" and (wins := pareto_wins(versions)):
        return rng.choices(list(wins), list(wins.values()))[0]
    if strategy.parents in ("first", "newest"):
        return list(versions)[0 if strategy.parents == "first" else -1]
    return ranked(versions, strategy.caution)[0]


def pareto_wins(versions: Versions) -> dict[int, int]:
    """GEPA's: on how many tasks each is best. From the worst up, one that shares all its wins goes."""
    by_task = {one: means(tasks) for one, tasks in versions.items()}
    floor = floor_of(mean for own in by_task.values() for mean in own if mean is not None)
    scores = {one: [floor if mean is None else mean for mean in own] for one, own in by_task.items()}
    fronts = [
        {one for one, score in zip(scores, column, strict=True) if score == max(column)}
        for column in zip(*scores.values(), strict=True)
    ]
    for one in sorted(scores, key=lambda one: (sum(scores[one]), -one)):
        if all(len(front) > 1 for front in fronts if one in front):
            fronts = [front - {one} for front in fronts]
    return {one: wins for one in scores if (wins := sum(one in front for front in fronts))}
