"""The gate's verdicts and error rates, on simulated trials."""

import random

import pytest
from scipy import stats

from sapwood.stats.collapses import chance_of_no_gain
from sapwood.stats.gate import Gate, Pair


def seeds(rng, gain):
    """Runs differ by their seed, and each is scored on 100 tasks. Without a gain, one in ten fails."""

    def score(mean):
        failure_rate = 0 if gain else 0.1
        rate = 0.05 if rng.random() < failure_rate else rng.gauss(mean, 0.08)
        return rate + rng.gauss(0, 0.05)

    while True:
        yield score(0.4 + gain) - score(0.4)


def tasks(rng, gain):
    while True:
        chance = rng.uniform(0, 0.6)
        yield (rng.random() < chance + gain) - (rng.random() < chance)


PASSING = ("better", "provisional")


TRIALS = [(Gate("seed", 6), seeds), (Gate("seed", 16), seeds), (Gate("task", 100), tasks)]


@pytest.mark.parametrize(("test", "pairs"), TRIALS)
def test_it_rarely_tells_an_unchanged_candidate_apart_and_finds_a_large_gain(test, pairs):
    rng = random.Random(0)
    unchanged, improved = ([test.decide(pairs(rng, gain)) for _ in range(1000)] for gain in (0, 0.3))
    assert sum(decision.verdict != "undecided" for decision in unchanged) <= 65
    assert sum(decision.verdict in PASSING for decision in improved) >= 800
    assert sum(low <= 0.3 <= high for low, high in (decision.interval for decision in improved)) >= 930


def test_candidates_share_the_error_rate():
    rng = random.Random(0)
    test = Gate("seed", 8, candidates=5)
    assert sum(test.looks.values()) == pytest.approx(0.01)
    rounds = [
        [test.decide(rng.gauss(0, 0.1) for _ in range(8)).verdict for _ in range(5)] for _ in range(1000)
    ]
    assert 20 <= sum(verdicts != ["undecided"] * 5 for verdicts in rounds) <= 65


def test_the_smallest_gain_is_found_about_four_times_in_five():
    rng = random.Random(0)
    test = Gate("seed", 6)
    found = [test.decide(rng.gauss(test.smallest_gain, 0.1) for _ in range(6)).verdict for _ in range(1000)]
    assert 760 <= sum(map(found.count, PASSING)) <= 850


def collapsing(rng, base, gain, rate):
    while True:
        ours = 0 if rng.random() < rate else min(1, rng.gauss(base + gain, 0.03))
        theirs = min(1, max(0, rng.gauss(base, 0.03)))
        yield Pair(ours - theirs, theirs)


@pytest.mark.parametrize("budget", [3, 6, 12, 30])
@pytest.mark.parametrize(("base", "gain"), [(0.5, 0.1), (0.7, 0.2), (0.2, 0.3), (0.05, 0.6)])
def test_a_candidate_whose_collapses_cancel_its_gain_is_rarely_better(budget, base, gain):
    rng = random.Random(0)
    test = Gate("seed", budget)
    rate = gain / (base + gain)
    verdicts = [test.compare(collapsing(rng, base, gain, rate)).verdict for _ in range(300)]
    assert verdicts.count("better") <= 15


def test_nor_is_one_that_gains_a_little_on_most_tasks_and_loses_all_on_a_few():
    rng = random.Random(0)
    test = Gate("task", 200)
    verdicts = [test.decide(rng.choices([0.011, -1], [1, 0.011], k=200)).verdict for _ in range(300)]
    assert verdicts.count("better") <= 15 < verdicts.count("provisional")


def test_a_baseline_with_nothing_to_lose_needs_few_seeds():
    decision = Gate("seed", 6).compare([Pair(0.4, 0.0)] * 6)
    assert (decision.verdict, decision.pairs, decision.collapse_rate) == ("better", 3, None)


def test_the_chance_of_no_gain_is_the_sign_tests_for_wins_and_losses_and_agrees_with_sampling():
    signs = [1] * 9 + [-1] * 3 + [0] * 5
    assert chance_of_no_gain(signs, 1) == pytest.approx(stats.binomtest(9, 12, alternative="greater").pvalue)
    differences = [0.3, 0.1, -0.2, 0.25, 0.4, -0.05]
    weights = stats.dirichlet([1] * 7).rvs(100_000, random_state=0)
    sampled = (weights @ [*differences, -0.6] <= 0).mean()
    assert chance_of_no_gain(differences, 0.6) == pytest.approx(sampled, abs=0.005)


@pytest.mark.parametrize("test", [Gate("seed", 8), Gate("task", 40)])
def test_a_verdict_by_reward_does_not_depend_on_its_scale(test):
    rng = random.Random(0)
    verdicts = set()
    for gain in (-2, 0, 0.6, 3):
        drawn = [(rng.gauss(gain, 0.3), rng.gauss(-1, 0.3)) for _ in range(test.budget)]
        plain, scaled = (
            test.compare(
                Pair(scale * difference, scale * base, (-3 * scale, 3 * scale)) for difference, base in drawn
            )
            for scale in (1, 500)
        )
        assert (scaled.verdict, scaled.measure) == (plain.verdict, "reward")
        assert scaled.interval == pytest.approx([500 * end for end in plain.interval])
        verdicts.add(plain.verdict)
    assert verdicts >= {"worse", "undecided", "better"}


def test_with_one_look_the_interval_is_students():
    differences = [0.1, -0.3, -0.25]
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert Gate("seed", 3).decide(differences).interval == pytest.approx(tuple(expected))


def test_equal_differences_are_no_certainty_and_lost_pairs_are_spent():
    assert Gate("seed", 3).decide([0.01] * 3).verdict == "undecided"
    assert Gate("seed", 4).decide([-0.5, None, 0.2, -0.5, 1]).pairs == 3
    assert Gate("task", 2).decide([None, None]).verdict == "undecided"


def test_a_gate_that_seeks_only_gains_gives_up_on_a_candidate_that_is_not_ahead():
    behind = [0.1, -0.2, 0.0] * 2
    ahead = [0.1, 0.2, -0.1] * 2
    assert [Gate("seed", 6, gives_up=True).decide(differences).pairs for differences in (behind, ahead)] == [
        3,
        6,
    ]
    assert Gate("seed", 6).decide(behind).pairs == 6
