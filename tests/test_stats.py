import itertools
import random
from statistics import fmean

import pytest
from scipy.stats import binomtest

from sapwood.stats.intervals import clustered_wilson, paired, wilson
from sapwood.stats.passes import doublings, pass_all, pass_at


def test_the_estimators_are_means_over_every_choice_of_k_attempts():
    for solved, k in itertools.product(range(7), range(1, 7)):
        choices = list(itertools.combinations([1] * solved + [0] * (6 - solved), k))
        assert pass_at(k, solved, 6) == pytest.approx(fmean(map(any, choices)))
        assert pass_all(k, solved, 6) == pytest.approx(fmean(map(all, choices)))
    assert doublings(6) == [1, 2, 4, 6]


def test_repeating_an_attempt_does_not_narrow_the_interval():
    assert clustered_wilson([[1] * 8] * 3 + [[0] * 8] * 7) == pytest.approx(wilson(3, 10))


@pytest.mark.parametrize("likeness", [0.2, 5])
def test_the_clustered_interval_covers_the_truth(likeness):
    rng, covered = random.Random(0), 0
    for _ in range(500):
        rates = [rng.betavariate(likeness, 3 * likeness) for _ in range(30)]
        low, high = clustered_wilson([[rng.random() < rate for _ in range(8)] for rate in rates])
        covered += low <= 0.25 <= high
    assert 0.92 <= covered / 500 <= 0.985


def test_the_paired_interval_covers_the_truth_and_is_never_a_point():
    rng = random.Random(0)
    intervals = [paired(rng.choices([1, 0, -1], [0.2, 0.75, 0.05], k=40)) for _ in range(1000)]
    assert 0.93 <= fmean(low <= 0.15 <= high for low, high in intervals) <= 0.98
    assert paired([1, 1])[0] < 0 < paired([0] * 50)[1]


@pytest.mark.parametrize(("successes", "trials"), [(0, 10), (16, 100), (100, 100), (1, 1)])
def test_the_interval_is_wilsons(successes, trials):
    expected = binomtest(successes, trials).proportion_ci(method="wilson")
    assert wilson(successes, trials) == pytest.approx(tuple(expected), abs=1e-4)
