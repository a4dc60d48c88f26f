"""The gate: is a candidate better than the baseline? A paired test that may stop early. See docs/gate.md."""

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
POWER = 0.8


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    gain: float  # the candidate's mean score less the baseline's
    interval: Interval  # for seeds, it holds if their differences are roughly normal
    pairs: int
    measure: Measure = "success"
    collapse_rate: float | None = None  # if provisional: the highest that is not ruled out
    pairs_needed: int | None = None  # if provisional: about as many as would make it `better`


@dataclass(frozen=True)
class Pair:
    difference: float  # the candidate's score less the baseline's
    baseline: float | None = None
    rewards: Interval | None = None  # the lowest and highest of a task. None if the scores are successes

    @property
    def is_collapse(self) -> bool:
        """Without the baseline's score, any loss may be one."""
        if self.baseline is None:
            return self.difference < 0
        return has_collapsed(self.baseline + self.difference, self.baseline, self.floor)

    @property
    def floor(self) -> float:
        return floor_of(self.rewards or ())


def floor_of(scores: Iterable[float]) -> float:
    """What a collapsed run is taken to score."""
    return min([0.0, *scores])


def has_collapsed(score: float, baseline: float, floor: float) -> bool:
    """Whether it is nearer to the floor than to the baseline."""
    return score < (baseline + floor) / 2


def has_fallen_behind(scores: Sequence[float], baseline: float) -> bool:
    """Whether one run, with these scores on its tasks, has collapsed or is clearly below the baseline."""
    _, high = mean_reward([[score] for score in scores])
    return high < baseline or has_collapsed(fmean(scores), baseline, floor_of([*scores, baseline]))


@dataclass(frozen=True)
class Gate:
    """The chance that any of the `candidates` is called `better` and is not, is at most `level`."""

    unit: Unit
    budget: int  # pairs for each candidate
    candidates: int = 1
    level: float = LEVEL
    resolution: float = 0.01  # of a seed's score: seeds that agree more closely than this do so by luck
    gives_up: bool = False  # at any look at which the candidate is not ahead, where only gains are sought

    @property
    def looks(self) -> dict[int, float]:
        """After how many pairs it looks, and the error rate that each look may spend."""
        level, quarters = self.level / self.candidates, (self.budget * part // 4 for part in (1, 2, 3))
        early = sorted({pairs for pairs in quarters if pairs >= FIRST_LOOK[self.unit]})
        spent = {pairs: level * EARLY_SHARE / len(early) for pairs in early}
        return spent | {self.budget: level - sum(spent.values())}

    @property
    def smallest_gain(self) -> float:
        """That it finds four times in five, at least provisionally, if pairs differ as they usually do."""
        freedom, level = self.budget - 1, self.looks[self.budget]
        errors = student_quantile(freedom, 1 - level / 2) + student_quantile(freedom, POWER)
        return errors * USUAL_SPREAD[self.unit] / math.sqrt(self.budget)

    def decide(self, differences: Iterable[float | None]) -> Decision:
        """From differences in success alone, so that a collapse is taken to cost all there is."""
        return self.compare(None if difference is None else Pair(difference) for difference in differences)

    def compare(self, pairs: Iterable[Pair | None]) -> Decision:
        """It draws no more than it needs. A pair that could not be scored is None, and is spent."""
        seen, looks = list[Pair](), self.looks
        for spent, pair in enumerate(pairs, 1):
            if pair:
                seen.append(pair)
            if spent == self.budget:
                break
            if spent in looks:
                decision = self._look(seen, looks[spent])
                if decision.verdict in ("better", "worse") or (self.gives_up and decision.gain <= 0):
                    return decision
        return self._look(seen, looks[self.budget])

    def _look(self, pairs: Sequence[Pair], level: float) -> Decision:
        differences = [pair.difference for pair in pairs]
        rewards = [reward for pair in pairs for reward in pair.rewards or ()]
        measure: Measure = "reward" if rewards else "success"
        span = span_of(rewards) if rewards else 1.0
        low, high = self._interval(differences, measure, span, level)
        decision = Decision("undecided", fmean(differences or [0]), (low, high), len(pairs), measure)
        if high < 0:
            return replace(decision, verdict="worse")
        if low <= 0:
            return decision
        loss = self._loss(pairs, span)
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
        if len(differences) < 2:
            return -span, span
        if self.unit == "task" and measure == "success":
            return paired(differences, level)
        if self.unit == "task":
            return paired_rewards(differences, span, level)
        low, high = student(differences, level, self.resolution * span)
        return (low, high) if measure == "reward" else (max(-1.0, low), min(1.0, high))

    def _loss(self, pairs: Sequence[Pair], span: float) -> float:
        """What one collapse would cost. A run can lose only what the baseline has, and a task anything."""
        baselines = [pair.baseline for pair in pairs if pair.baseline is not None]
        if self.unit == "task" or not baselines:
            return span
        floor = min(pair.floor for pair in pairs)
        return max(max(baselines) - floor, self.resolution * span)

    def _pairs_needed(self, decision: Decision, loss: float) -> int:
        level = self.level / self.candidates * (1 - EARLY_SHARE) * COLLAPSE_SHARE[self.unit]
        return max(decision.pairs + 1, pairs_needed(decision.gain, loss, level))
