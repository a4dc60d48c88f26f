"""Which tasks tell good harnesses from bad ones, and a stratified split of them."""

import math
import random
import statistics
from collections.abc import Mapping, Sequence

STRATA = 4
DECIMALS = 9  # so that rounding errors do not make a constant score vary

ScoreTable = Mapping[str, Sequence[float]]  # each task's scores, under the same harnesses in the same order


def sensitivities(scores: ScoreTable) -> dict[str, float]:
    """Correlate each task's score with the score on all the other tasks, over the harnesses."""
    totals = [math.fsum(column) for column in zip(*scores.values(), strict=True)]

    def sensitivity(row: Sequence[float]) -> float:
        # The task is left out of the total, or it would correlate with itself.
        others = [round(total - score, DECIMALS) for total, score in zip(totals, row, strict=True)]
        both_vary = len(set(row)) > 1 and len(set(others)) > 1
        return statistics.correlation(row, others) if both_vary else 0.0

    return {task: sensitivity(row) for task, row in scores.items()}


def stratified_split(
    scores: ScoreTable, keep: float, visible_share: float, rng: random.Random
) -> tuple[list[str], list[str]]:
    """Return visible and hidden tasks. Each stratum of difficulty gives the share `keep`, by sensitivity."""
    sensitivity = sensitivities(scores)
    sensitive = [task for task in scores if sensitivity[task] > 0]
    easiest_first = sorted(sensitive, key=lambda task: -sum(scores[task]))

    visible: list[str] = []
    hidden: list[str] = []
    for number in range(STRATA):
        start = len(easiest_first) * number // STRATA
        end = len(easiest_first) * (number + 1) // STRATA
        stratum = sorted(easiest_first[start:end], key=lambda task: -sensitivity[task])
        kept = stratum[: math.ceil(keep * len(stratum))]
        rng.shuffle(kept)
        # The running total is rounded, so that the strata's rounding errors do not add up.
        total = len(visible) + len(hidden) + len(kept)
        count = round(visible_share * total) - len(visible)
        visible += kept[:count]
        hidden += kept[count:]
    return visible, hidden
