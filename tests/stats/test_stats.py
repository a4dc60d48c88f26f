import itertools
import random
from statistics import fmean

import pytest
from scipy.stats import binomtest

from sapwood.stats.intervals import clustered_wilson, mean_reward, paired, paired_rewards, span_of, wilson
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
    rng = random.Random(0)
    covered = 0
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


# How a reward is drawn, and its mean.
REWARDS = {
    "normal": (lambda rng: rng.gauss(-300, 40), -300),
    "marks": (lambda rng: rng.choice([1, 2, 5]), 8 / 3),
    "rare prize": (lambda rng: rng.choices([-3, 3], [0.9, 0.1])[0], -2.4),
    "minute": (lambda rng: rng.uniform(0, 1e-6), 5e-7),
}


@pytest.mark.parametrize("tasks", [8, 40])
@pytest.mark.parametrize("kind", REWARDS)
def test_the_intervals_of_rewards_cover_the_truth_on_any_scale(kind, tasks):
    draw, truth = REWARDS[kind]
    rng = random.Random(0)
    means = differences = 0
    for _ in range(400):
        ours = [draw(rng) for _ in range(tasks)]
        theirs = [draw(rng) for _ in range(tasks)]
        low, high = mean_reward([[reward] for reward in ours])
        means += low <= truth <= high
        gains = [a - b for a, b in zip(ours, theirs, strict=True)]
        low, high = paired_rewards(gains, span_of(ours + theirs))
        differences += low <= 0 <= high
    assert min(means, differences) >= 0.92 * 400


def test_the_intervals_of_rewards_follow_the_scale_and_are_never_a_point():
    clusters = [[1, 2], [2, 5], [5, 5], [1, 1]] * 10
    low, high = mean_reward(clusters)
    moved = mean_reward([[100 * reward - 700 for reward in cluster] for cluster in clusters])
    assert moved == pytest.approx((100 * low - 700, 100 * high - 700))
    assert 2.1 < low < 2.75 < high < 3.4
    low, high = mean_reward([[-3.0]] * 30)
    assert -3.5 < low < -3 < high < -2.5
    assert paired_rewards([4] * 30, span_of([1, 5]))[0] > 3
    assert paired_rewards([0] * 30, span_of([0, 0]))[1] > 0
