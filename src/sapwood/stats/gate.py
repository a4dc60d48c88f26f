"""The gate: is a candidate better than the baseline? A paired test that may stop early. See docs/gate.md."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

from sapwood.stats.intervals import Interval, paired

Unit = Literal["task", "seed"]
Verdict = Literal["better", "worse", "undecided"]

LEVEL = 0.05
EARLY_SHARE = 0.2  # of the error rate, for the looks before the last
FIRST_LOOK: dict[Unit, int] = {"task": 20, "seed": 3}
USUAL_SPREAD: dict[Unit, float] = {"task": 0.5, "seed": 0.1}  # the deviation of a pair's difference
POWER = 0.8


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    gain: float  # the candidate's mean score less the baseline's
    interval: Interval
    pairs: int


@dataclass(frozen=True)
class Gate:
    """The chance that any interval of any of the `candidates` misses its true gain is at most `level`."""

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
        """That it finds four times in five, if pairs differ as much as they usually do."""
        freedom, level = self.budget - 1, self.looks[self.budget]
        errors = _student(freedom, 1 - level / 2) + _student(freedom, POWER)
        return errors * USUAL_SPREAD[self.unit] / math.sqrt(self.budget)

    def decide(self, differences: Iterable[float | None]) -> Decision:
        """It draws no more than it needs. A pair that could not be scored is None, and is spent."""
        seen, looks = list[float](), self.looks
        for spent, difference in enumerate(differences, 1):
            seen += [] if difference is None else [difference]
            if spent == self.budget:
                break
            if spent in looks:
                decision = self._look(seen, looks[spent])
                if decision.verdict != "undecided" or (self.gives_up and decision.gain <= 0):
                    return decision
        return self._look(seen, looks[self.budget])

    def _look(self, differences: Sequence[float], level: float) -> Decision:
        count = len(differences)
        if count < 2:
            return Decision("undecided", fmean(differences or [0]), (-1.0, 1.0), count)
        gain = fmean(differences)
        if self.unit == "task":
            low, high = paired(differences, level)
        else:
            margin = (
                _student(count - 1, 1 - level / 2) * max(stdev(differences), self.resolution) / count**0.5
            )
            low, high = max(-1.0, gain - margin), min(1.0, gain + margin)
        return Decision(
            "better" if low > 0 else "worse" if high < 0 else "undecided", gain, (low, high), count
        )


def _student(freedom: int, share: float) -> float:
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(freedom, share))
