"""Confidence intervals, at 95% unless a level is given."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev, variance

Z = NormalDist().inv_cdf(0.975)

Interval = tuple[float, float]


def wilson(successes: float, trials: float) -> Interval:
    """Return the Wilson score interval of a rate.

    It keeps its coverage near 0 and 1, and is conservative for partial credit.
    """
    centre = (successes + Z**2 / 2) / (trials + Z**2)
    margin = Z * math.sqrt(successes * (trials - successes) / trials + Z**2 / 4) / (trials + Z**2)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def clustered_wilson(clusters: Sequence[Sequence[float]]) -> Interval:
    """Return an interval for the mean success over tasks, where a cluster is one task's attempts.

    Attempts at one task are correlated. They count as so many independent trials as would give the variance
    that is seen between the tasks: at least one for each task, and at most one for each attempt.
    """
    means = [fmean(cluster) for cluster in clusters]
    attempts = sum(map(len, clusters))
    rate = fmean(means)
    trials = float(len(means))
    if len(means) > 1 and 0 < rate < 1:
        variance_of_mean = variance(means) / len(means)
        effective = rate * (1 - rate) / variance_of_mean if variance_of_mean else attempts
        trials = max(trials, min(attempts, effective))
    return wilson(rate * trials, trials)


def paired(differences: Sequence[float], level: float = 0.05) -> Interval:
    """Return the Agresti-Min interval for the mean of paired differences between -1 and 1.

    Half a win, half a loss and a tie are added, so that a few tasks which happen to agree do not give an
    interval of no width.
    """
    # The added pairs weigh 2 in all. They add nothing to the sum, and 1 to the sum of squares.
    count = len(differences) + 2
    centre = sum(differences) / count
    mean_square = (sum(difference * difference for difference in differences) + 1) / count
    z = NormalDist().inv_cdf(1 - level / 2)
    margin = z * math.sqrt((mean_square - centre**2) / count)
    return max(-1.0, centre - margin), min(1.0, centre + margin)


def mean_reward(clusters: Sequence[Sequence[float]]) -> Interval:
    """Return an interval for the mean reward over tasks, on any scale. A cluster is one task's attempts.

    Student's interval is too narrow where one of the rewards is rare. So it is joined with that of Agresti
    and Coull, which adds about two tasks at the lowest reward that was seen, and two at the highest.
    """
    means = [fmean(cluster) for cluster in clusters]
    lowest = min(map(min, clusters))
    highest = max(map(max, clusters))
    if lowest == highest or len(means) == 1:
        # There is no spread to measure. This is the width of Wilson's interval at a rate of 0 or 1.
        margin = span_of([lowest, highest]) * Z**2 / (len(means) + Z**2)
        return means[0] - margin, means[0] + margin
    values = [*means, lowest, highest]
    weights = [*(1.0 for _ in means), Z**2 / 2, Z**2 / 2]
    centre = fmean(values, weights)
    spread = fmean([(value - centre) ** 2 for value in values], weights)
    margin = Z * math.sqrt(spread / sum(weights))
    return _hull((centre - margin, centre + margin), student(means))


def paired_rewards(differences: Sequence[float], span: float, level: float = 0.05) -> Interval:
    """Return an interval for the mean difference on any scale. `span` is `span_of` both sides' rewards."""
    low, high = paired([difference / span for difference in differences], level)
    scaled = (span * low, span * high)
    if len(differences) < 2:
        return scaled
    return _hull(scaled, student(differences, level))


def span_of(rewards: Sequence[float]) -> float:
    """Return the range of the rewards. If they are all the same, their own size has to serve as the scale."""
    return max(rewards) - min(rewards) or abs(rewards[0]) or 1.0


def student(values: Sequence[float], level: float = 0.05, least_deviation: float = 0.0) -> Interval:
    """Return Student's t interval for the mean of two or more values that are roughly normal."""
    error = max(stdev(values), least_deviation) / math.sqrt(len(values))
    margin = student_quantile(len(values) - 1, 1 - level / 2) * error
    return fmean(values) - margin, fmean(values) + margin


def student_quantile(freedom: int, share: float) -> float:
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(freedom, share))


def _hull(first: Interval, second: Interval) -> Interval:
    return min(first[0], second[0]), max(first[1], second[1])
