"""A running mean for each step."""

from sapwood.stats.trends import Curve


class Series:
    """Accumulates a metric by step, to become a `Curve`. A log without steps has the one step 0."""

    def __init__(self) -> None:
        self._sums: dict[int, list[float]] = {}  # the total and the count

    def __bool__(self) -> bool:
        return bool(self._sums)

    def add(self, step: int | None, total: float, count: float = 1) -> None:
        """Add `count` observations that sum to `total`. Booleans make the series a rate."""
        sums = self._sums.get(step or 0)
        if sums is None:
            self._sums[step or 0] = [total, count]
        else:
            sums[0] += total
            sums[1] += count

    def curve(self) -> Curve:
        steps = sorted(self._sums)
        sums = [self._sums[step] for step in steps]
        return Curve(steps, [total / count for total, count in sums], [count for _, count in sums])
