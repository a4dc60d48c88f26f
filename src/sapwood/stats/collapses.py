"""What a few paired runs say about a collapse: a rare, large loss that none of them may have met."""

import math
from collections.abc import Sequence


def chance_of_no_gain(differences: Sequence[float], loss: float) -> float:
    """Return Gaffke's p-value for a mean of at most 0, where no difference is below -`loss`.

    It assumes nothing else of the distribution. One pair with that loss is added, and the pairs get weights
    that are uniform on the simplex. This is the chance that their weighted sum is not above 0, by Varsi's
    recursion.
    """
    wins = [difference for difference in differences if difference > 0]
    losses = [-difference for difference in differences if difference < 0]
    outweighed = [1.0, *(0.0 for _ in wins)]  # the chance that the losses so far outweigh so many wins
    unseen_loss = max([loss, *losses])
    for lost in [*losses, unseen_loss]:
        for count, won in enumerate(wins, 1):
            outweighed[count] = (won * outweighed[count] + lost * outweighed[count - 1]) / (won + lost)
    return outweighed[-1]


def highest_rate(seen: int, trials: int, level: float) -> float:
    """Return the Clopper-Pearson upper bound on the rate of an event that was `seen` in `trials`."""
    from scipy.special import betaincinv  # slow to import

    return float(betaincinv(seen + 1, trials - seen, 1 - level)) if seen < trials else 1.0


def pairs_needed(gain: float, loss: float, level: float) -> int:
    """Return how many pairs, each with this gain, would bring `chance_of_no_gain` down to `level`."""
    return math.ceil(math.log(level) / math.log(loss / (loss + gain)))
