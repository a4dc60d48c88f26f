"""Intervals, at 95% unless a level is given."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev, variance

Z = NormalDist().inv_cdf(0.975)

Interval = tuple[float, float]


def wilson(successes: float, trials: float) -> Interval:
    """The Wilson score interval of a rate. It stays honest at 0 and 1, and is cautious for partial credit."""
    centre = (successes + Z**2 / 2) / (trials + Z**2)
    margin = Z * math.sqrt(successes * (trials - successes) / trials + Z**2 / 4) / (trials + Z**2)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def clustered_wilson(clusters: Sequence[Sequence[float]]) -> Interval:
    """For the mean of the clusters' means. Attempts at one task are alike, so they count for less.

    They count as so many independent trials as would give the variance that is seen between the tasks.
    """
    means = [fmean(cluster) for cluster in clusters]
    most = sum(map(len, clusters))
    rate, trials = fmean(means), float(len(means))
    if len(means) > 1 and 0 < rate < 1:
        spread = variance(means) / len(means)
        trials = max(trials, min(most, rate * (1 - rate) / spread if spread else most))
    return wilson(rate * trials, trials)


def paired(differences: Sequence[float], level: float = 0.05) -> Interval:
    """For the mean of differences between -1 and 1, by Agresti and Min: with half a win, half a loss and a
    tie added, a few tasks that happen to agree do not give an interval of no width.
    """
    count = len(differences) + 2
    centre = sum(differences) / count
    errors = NormalDist().inv_cdf(1 - level / 2)
    margin = errors * math.sqrt(((sum(d * d for d in differences) + 1) / count - centre**2) / count)
    return max(-1.0, centre - margin), min(1.0, centre + margin)


def mean_reward(clusters: Sequence[Sequence[float]]) -> Interval:
    """For the mean of the clusters' means, on any scale.

    Student's interval is too narrow where one of the rewards is rare. So it is joined with that of Agresti
    and Coull, which adds about two tasks at the lowest reward that was seen, and two at the highest.
    """
    means = [fmean(cluster) for cluster in clusters]
    lowest = min(map(min, clusters))
    highest = max(map(max, clusters))
    if lowest == highest or len(means) == 1:
        margin = span_of([lowest, highest]) * Z**2 / (len(means) + Z**2)
        return means[0] - margin, means[0] + margin
    values = [*means, lowest, highest]
    weights = [*(1.0 for _ in means), Z**2 / 2, Z**2 / 2]
    centre = fmean(values, weights)
    spread = fmean([(value - centre) ** 2 for value in values], weights)
    margin = Z * math.sqrt(spread / sum(weights))
    return _joined((centre - margin, centre + margin), student(means))


def paired_rewards(differences: Sequence[float], span: float, level: float = 0.05) -> Interval:
    """For the mean of differences on any scale. `span` is `span_of` the rewards of both sides."""
    low, high = paired([difference / span for difference in differences], level)
    scaled = (span * low, span * high)
    if len(differences) < 2:
        return scaled
    return _joined(scaled, student(differences, level))


def span_of(rewards: Sequence[float]) -> float:
    """From the lowest to the highest. Rewards that are all the same show no scale but their own size."""
    return max(rewards) - min(rewards) or abs(rewards[0]) or 1.0


def student(values: Sequence[float], level: float = 0.05, least_deviation: float = 0.0) -> Interval:
    """For the mean of two or more values that are roughly normal."""
    error = max(stdev(values), least_deviation) / math.sqrt(len(values))
    margin = student_quantile(len(values) - 1, 1 - level / 2) * error
    return fmean(values) - margin, fmean(values) + margin


def student_quantile(freedom: int, share: float) -> float:
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(freedom, share))


def _joined(first: Interval, second: Interval) -> Interval:
    return min(first[0], second[0]), max(first[1], second[1])
