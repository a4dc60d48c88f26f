"""Which tasks tell good harnesses from bad ones, and an even split of them."""

import math
import random
import statistics
from collections.abc import Mapping, Sequence

STRATA = 4

Scores = Mapping[str, Sequence[float]]  # each task's, under the same harnesses in the same order


def sensitivities(scores: Scores) -> dict[str, float]:
    """Over the harnesses, the correlation of a task's score with their mean on all the other tasks."""
    totals = [math.fsum(column) for column in zip(*scores.values(), strict=True)]

    def sensitivity(own: Sequence[float]) -> float:
        others = [round(total - score, 9) for total, score in zip(totals, own, strict=True)]
        return statistics.correlation(own, others) if len(set(own)) > 1 and len(set(others)) > 1 else 0.0

    return {task: sensitivity(own) for task, own in scores.items()}


def split(scores: Scores, keep: float, visible: float, rng: random.Random) -> tuple[list[str], list[str]]:
    """Visible and hidden tasks, from the easiest on. Each stratum of difficulty keeps its most sensitive."""
    worth = sensitivities(scores)
    by_difficulty = sorted((task for task in scores if worth[task] > 0), key=lambda task: -sum(scores[task]))
    shown, hidden, count = list[str](), list[str](), len(by_difficulty)
    for number in range(STRATA):
        stratum = by_difficulty[count * number // STRATA : count * (number + 1) // STRATA]
        kept = sorted(stratum, key=lambda task: -worth[task])[: math.ceil(keep * len(stratum))]
        rng.shuffle(kept)
        owed = round(visible * (len(shown) + len(hidden) + len(kept))) - len(shown)
        shown, hidden = shown + kept[:owed], hidden + kept[owed:]
    return shown, hidden
