"""Noisy curves: how high they stand, whether they have moved, and since when."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from sapwood.stats.intervals import wilson

MIN_POINTS = 16  # fewer show no trend
MIN_WINDOW = 6
CLEAR = 3.0  # the standard errors that make a change more than noise
_CLEAR_FROM_BEST = 4  # and those for a fall from the best stretch, which was picked for being high
_BOUND_SHARE = 0.6  # of a threshold, which the lower end of a rate's interval must reach
_MAD_TO_DEVIATION = 1.5  # about the ratio for normal noise


@dataclass(frozen=True)
class Shift:
    """The change in a curve's mean between two stretches."""

    before: float
    after: float
    error: float  # the standard error of the difference

    @property
    def size(self) -> float:
        return self.after - self.before

    @property
    def rose(self) -> bool:
        return self.size > CLEAR * self.error

    @property
    def fell(self) -> bool:
        return self.size < -CLEAR * self.error


@dataclass(frozen=True)
class Curve:
    """A metric by step, with at least one point."""

    steps: Sequence[int]
    values: Sequence[float]
    counts: Sequence[float]  # how many things each value is the mean of; 1 if that is not known

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, part: slice) -> "Curve":
        return Curve(self.steps[part], self.values[part], self.counts[part])

    @cached_property
    def count(self) -> float:
        return sum(self.counts)

    @cached_property
    def mean(self) -> float:
        """The mean of the values, weighted by their counts."""
        points = zip(self.values, self.counts, strict=True)
        return math.fsum(value * count for value, count in points) / self.count

    @cached_property
    def head(self) -> "Curve":
        """The first quarter, and at least `MIN_WINDOW` points."""
        return self[: self._window]

    @cached_property
    def tail(self) -> "Curve":
        """The last quarter, and at least `MIN_WINDOW` points."""
        return self[-self._window :]

    @cached_property
    def noise(self) -> float:
        """The deviation of a point, from the differences of neighbours, which a trend does not swell."""
        squares = [(later - earlier) ** 2 for earlier, later in itertools.pairwise(self.values)]
        # The difference of two independent points has twice the variance of one.
        return math.sqrt(math.fsum(squares) / (2 * len(squares))) if squares else 0.0

    @cached_property
    def shift(self) -> Shift | None:
        """The change from its head to its tail, or None if it is too short to say."""
        return _between(self.head, self.tail, self) if len(self) >= MIN_POINTS else None

    @cached_property
    def fall(self) -> Shift | None:
        """The change from its best stretch to its last, or None if it is too short to say."""
        if len(self) < MIN_POINTS:
            return None
        width = max(MIN_WINDOW, len(self) // 8)
        sums = [0.0, *itertools.accumulate(self.values)]
        starts = range(len(self) - 2 * width + 1)  # of the stretches that end before the last one begins
        best = max(starts, key=lambda start: sums[start + width] - sums[start])
        shift = _between(self[best : best + width], self[-width:], self)
        # `fell` tests against `CLEAR` errors, so the stricter bar is set by widening the error.
        return Shift(shift.before, shift.after, shift.error * _CLEAR_FROM_BEST / CLEAR)

    def by_step(self) -> dict[int, float]:
        return dict(zip(self.steps, self.values, strict=True))

    def exceeds(self, share: float) -> bool:
        """Return whether a rate's tail is at least `share`, over too many things to be so by chance."""
        rate = min(1.0, self.tail.mean)
        return rate >= share and is_beyond_chance(share, rate * self.tail.count, self.tail.count)

    def high_since(self, limit: float = 0) -> int:
        """Return the step from which it is mostly over a third of its tail's level, and near `limit`."""
        level = max(self.tail.mean / 3, 0.75 * min(limit, self.tail.mean))
        # Of all stretches that reach to the end, take the one with the most excess, and of those the longest.
        excess = list(itertools.accumulate(value - level for value in reversed(self.values)))
        points_back = max(range(len(excess)), key=lambda back: (excess[back], back))
        return self.steps[-1 - points_back]

    def change_point(self, direction: int) -> int:
        """Return the index at which it left its earlier level, upwards for 1 and downwards for -1."""
        size = len(self)
        sums = [0.0, *itertools.accumulate(self.values)]

        def separation(split: int) -> float:
            difference = (sums[-1] - sums[split]) / (size - split) - sums[split] / split
            # The weight is that of a two-sample test, so a split near either end needs a larger difference.
            return direction * difference * math.sqrt(split * (size - split))

        split = max(range(1, size), key=separation, default=0)
        # The best split of a gradual change lies in its middle, so walk back to where it began.
        earlier = self.values[: split or 1]
        level = median(earlier)
        deviation = _MAD_TO_DEVIATION * median(abs(value - level) for value in earlier)
        while split > 1 and direction * (self.values[split - 1] - level) > 2 * deviation:
            split -= 1
        return split

    @property
    def _window(self) -> int:
        return max(MIN_WINDOW, len(self) // 4)


def is_beyond_chance(threshold: float, hits: float, trials: float) -> bool:
    """Return whether so many hits rule out a true rate that is far below the threshold."""
    lowest_rate, _ = wilson(hits, trials)
    return lowest_rate >= _BOUND_SHARE * threshold


def _between(early: Curve, late: Curve, whole: Curve) -> Shift:
    # A short stretch can look quiet by chance, so the two are never taken as quieter than the whole.
    noise = max(whole.noise, math.hypot(early.noise, late.noise) / math.sqrt(2))
    return Shift(early.mean, late.mean, noise * math.sqrt(1 / len(early) + 1 / len(late)))
