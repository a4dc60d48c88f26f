"""The gate: a sequential paired test of whether a candidate is better than the baseline.

A pair is one task for a frozen model, and one training seed for anything that is trained. The test looks at
the pairs a few times, may stop at any look, and divides its error rate among the looks and the candidates.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from sapwood.stats.collapses import chance_of_no_gain, highest_rate, pairs_needed
from sapwood.stats.intervals import (
    Interval,
    mean_reward,
    paired,
    paired_rewards,
    span_of,
    student,
    student_quantile,
)

Unit = Literal["task", "seed"]
Measure = Literal["success", "reward"]
Verdict = Literal["better", "provisional", "worse", "undecided"]

LEVEL = 0.05
EARLY_SHARE = 0.2  # of the error rate, for the looks before the last
FIRST_LOOK: dict[Unit, int] = {"task": 20, "seed": 3}
USUAL_SPREAD: dict[Unit, float] = {"task": 0.5, "seed": 0.1}  # the deviation of a pair's difference
# Of a look's error rate, for a false `better`. A search may give a candidate a second trial of more seeds.
COLLAPSE_SHARE: dict[Unit, float] = {"task": 1.0, "seed": 0.5}
POWER = 0.8  # for forecasts of the smallest gain that can be found


@dataclass(frozen=True)
class Decision:
    """The gate's verdict on a candidate, with the gain and its confidence interval.

    A gain is `provisional` if its interval is above 0, but a rare collapse could still outweigh it.
    """

    verdict: Verdict
    gain: float  # the candidate's mean score less the baseline's
    interval: Interval  # for seeds, it holds if their differences are roughly normal
    pairs: int
    measure: Measure = "success"
    collapse_rate: float | None = None  # if provisional: the highest that is not ruled out
    pairs_needed: int | None = None  # if provisional: about as many as would make it `better`


@dataclass(frozen=True)
class Pair:
    """The candidate and the baseline on one task or seed."""

    difference: float  # the candidate's score less the baseline's
    baseline: float | None = None
    rewards: Interval | None = None  # the lowest and highest of a task. None if the scores are successes

    @property
    def is_collapse(self) -> bool:
        """Whether the candidate collapsed. Without the baseline's score, any loss may be a collapse."""
        if self.baseline is None:
            return self.difference < 0
        return has_collapsed(self.baseline + self.difference, self.baseline, self.floor)

    @property
    def floor(self) -> float:
        return floor_of(self.rewards or ())


def floor_of(scores: Iterable[float]) -> float:
    """Return what a collapsed run is taken to score."""
    return min([0.0, *scores])


def has_collapsed(score: float, baseline: float, floor: float) -> bool:
    """Return whether the score is nearer to the floor than to the baseline."""
    return score < (baseline + floor) / 2


def has_fallen_behind(scores: Sequence[float], baseline: float) -> bool:
    """Return whether a run with these scores on its tasks has collapsed, or is clearly below `baseline`."""
    _, high = mean_reward([[score] for score in scores])
    return high < baseline or has_collapsed(fmean(scores), baseline, floor_of([*scores, baseline]))


@dataclass(frozen=True)
class Gate:
    """The test for one set of candidates. The chance of calling any wrongly `better` is at most `level`."""

    unit: Unit
    budget: int  # pairs for each candidate
    candidates: int = 1
    level: float = LEVEL
    resolution: float = 0.01  # of a seed's score: seeds that agree more closely than this do so by luck
    gives_up: bool = False  # whether it stops at any look at which the candidate is not ahead

    @property
    def looks(self) -> dict[int, float]:
        """The error rate that each look may spend, by the number of pairs after which it is taken."""
        # Bonferroni's bound: the error rates of all looks at all candidates add up to `self.level`.
        level = self.level / self.candidates
        quarters = {self.budget * quarter // 4 for quarter in (1, 2, 3)}
        early = sorted(pairs for pairs in quarters if pairs >= FIRST_LOOK[self.unit])
        looks = {pairs: level * EARLY_SHARE / len(early) for pairs in early}
        return looks | {self.budget: level - sum(looks.values())}

    @property
    def smallest_gain(self) -> float:
        """The gain that it finds four times in five, at least provisionally, at the usual spread."""
        freedom = self.budget - 1
        level = self.looks[self.budget]
        standard_errors = student_quantile(freedom, 1 - level / 2) + student_quantile(freedom, POWER)
        return standard_errors * USUAL_SPREAD[self.unit] / math.sqrt(self.budget)

    def decide(self, differences: Iterable[float | None]) -> Decision:
        """Decide from differences in success alone, so that a collapse is taken to cost all there is."""
        return self.compare(None if difference is None else Pair(difference) for difference in differences)

    def compare(self, pairs: Iterable[Pair | None]) -> Decision:
        """Decide, and draw no more pairs than that takes.

        A pair that could not be scored is None, and still counts against the budget.
        """
        scored: list[Pair] = []
        looks = self.looks
        for drawn, pair in enumerate(pairs, 1):
            if pair:
                scored.append(pair)
            if drawn == self.budget:
                break
            if drawn in looks:
                decision = self._look(scored, looks[drawn])
                if decision.verdict in ("better", "worse") or (self.gives_up and decision.gain <= 0):
                    return decision
        return self._look(scored, looks[self.budget])

    def _look(self, pairs: Sequence[Pair], level: float) -> Decision:
        differences = [pair.difference for pair in pairs]
        rewards = [reward for pair in pairs for reward in pair.rewards or ()]
        measure: Measure = "reward" if rewards else "success"
        span = span_of(rewards) if rewards else 1.0
        low, high = self._interval(differences, measure, span, level)
        gain = fmean(differences) if differences else 0.0
        decision = Decision("undecided", gain, (low, high), len(pairs), measure)
        if high < 0:
            return replace(decision, verdict="worse")
        if low <= 0:
            return decision
        # The interval knows only the pairs that were seen, and a few seeds often miss a collapse.
        loss = self._collapse_cost(pairs, span)
        level *= COLLAPSE_SHARE[self.unit]
        if chance_of_no_gain(differences, loss) <= level:
            return replace(decision, verdict="better")
        return replace(
            decision,
            verdict="provisional",
            collapse_rate=highest_rate(sum(pair.is_collapse for pair in pairs), len(pairs), level),
            pairs_needed=self._pairs_needed(decision, loss),
        )

    def _interval(
        self, differences: Sequence[float], measure: Measure, span: float, level: float
    ) -> Interval:
        if len(differences) < 2:  # there is no spread, so nothing is ruled out
            return -span, span
        if self.unit == "task" and measure == "success":
            return paired(differences, level)
        if self.unit == "task":
            return paired_rewards(differences, span, level)
        low, high = student(differences, level, self.resolution * span)
        if measure == "reward":
            return low, high
        return max(-1.0, low), min(1.0, high)

    def _collapse_cost(self, pairs: Sequence[Pair], span: float) -> float:
        # A run can lose only what the baseline has, and a task can lose anything.
        baselines = [pair.baseline for pair in pairs if pair.baseline is not None]
        if self.unit == "task" or not baselines:
            return span
        floor = min(pair.floor for pair in pairs)
        return max(max(baselines) - floor, self.resolution * span)

    def _pairs_needed(self, decision: Decision, loss: float) -> int:
        level = self.level / self.candidates * (1 - EARLY_SHARE) * COLLAPSE_SHARE[self.unit]
        return max(decision.pairs + 1, pairs_needed(decision.gain, loss, level))
