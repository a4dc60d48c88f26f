"""The gate's error rates on simulated trials, and its real arms."""

import random

import pytest
from scipy import stats

from sapwood import InputError
from sapwood.evolve import gate
from sapwood.stats.gate import Gate
from tests.support.chat import ENVS
from tests.support.server import serving


def seeds(rng, gain):
    """Runs differ by their seed, one in ten fails altogether, and each is scored on 100 tasks."""

    def score(mean):
        rate = 0.05 if rng.random() < 0.1 * (not gain) else rng.gauss(mean, 0.08)
        return rate + rng.gauss(0, 0.05)

    while True:
        yield score(0.4 + gain) - score(0.4)


def tasks(rng, gain):
    while True:
        chance = rng.uniform(0, 0.6)
        yield (rng.random() < chance + gain) - (rng.random() < chance)


TRIALS = [(Gate("seed", 6), seeds), (Gate("seed", 16), seeds), (Gate("task", 100), tasks)]


@pytest.mark.parametrize(("test", "pairs"), TRIALS)
def test_it_rarely_tells_an_unchanged_candidate_apart_and_finds_a_large_gain(test, pairs):
    rng = random.Random(0)
    unchanged, improved = ([test.decide(pairs(rng, gain)) for _ in range(1000)] for gain in (0, 0.3))
    assert sum(decision.verdict != "undecided" for decision in unchanged) <= 65
    assert sum(decision.verdict == "better" for decision in improved) >= 800
    assert sum(low <= 0.3 <= high for low, high in (decision.interval for decision in improved)) >= 930
    assert any(decision.pairs < test.budget for decision in improved)


def test_candidates_share_the_error_rate():
    rng, test = random.Random(0), Gate("seed", 8, candidates=5)
    assert sum(test.looks.values()) == pytest.approx(0.01)
    rounds = [
        [test.decide(rng.gauss(0, 0.1) for _ in range(8)).verdict for _ in range(5)] for _ in range(1000)
    ]
    assert 20 <= sum(verdicts != ["undecided"] * 5 for verdicts in rounds) <= 65


def test_the_smallest_gain_is_found_about_four_times_in_five():
    rng, test = random.Random(0), Gate("seed", 6)
    found = [test.decide(rng.gauss(test.smallest_gain, 0.1) for _ in range(6)).verdict for _ in range(1000)]
    assert 760 <= found.count("better") <= 850


def test_with_one_look_the_interval_is_students():
    differences = [0.1, -0.3, -0.25]
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert Gate("seed", 3).decide(differences).interval == pytest.approx(tuple(expected))


def test_equal_differences_are_no_certainty_and_lost_pairs_are_spent():
    assert Gate("seed", 3).decide([0.01] * 3).verdict == "undecided"
    assert Gate("seed", 4).decide([-0.5, None, 0.2, -0.5, 1]).pairs == 3
    assert Gate("task", 2).decide([None, None]).verdict == "undecided"


def test_a_frozen_model_is_paired_by_task_after_a_forecast(tmp_path, caplog):
    (recipe := tmp_path / "r.toml").write_text(f"env = '{ENVS}:Exam'\nharness.max_turns = 1")
    candidates = {
        "told": {"harness.instructions": "Say done."},
        "placebo": {"harness.instructions": "Hurry."},
    }
    with (
        serving(lambda request: "done" if "Say done" in str(request) else "hm") as seen,
        caplog.at_level("INFO"),
    ):
        options = {"overrides": {"model": {"name": "m", "url": seen.url}}, "budget": 80}
        planned = gate(recipe, candidates, dry_run=True, **options)
        assert (planned.decisions, planned.forecast.endpoint_calls, len(seen.requests)) == ({}, 240, 24)
        report = gate(recipe, candidates, **options)
    told, placebo = report.decisions.values()
    assert (report.paired_by, told.verdict, told.gain, told.pairs) == ("task", "better", 1, 20)
    assert (placebo.verdict, placebo.pairs) == ("undecided", 80)
    assert len(seen.requests) == 2 * 24 + 80 + 20 + 80  # the baseline plays each task once
    assert "240 endpoint calls" in caplog.text and "test task" not in str(seen.requests)


def test_a_candidate_cannot_win_by_an_easier_environment(recipe):
    exam = {"env.name": f"{ENVS}:Exam", "eval.tasks": 4}
    easier = {"easier": {"env.pays_for_anything": True}}
    decision = gate(recipe, easier, overrides=exam, steps=1, budget=2).decisions["easier"]
    assert (decision.verdict, decision.gain, decision.pairs) == ("undecided", 0, 2)
    with pytest.raises(InputError, match=r"unchanged \[env\]"):
        gate(recipe, easier, overrides=exam)


@pytest.mark.parametrize(
    ("candidates", "options", "message"),
    [
        ({}, {}, "a candidate"),
        ({"a": {}}, {"budget": 1}, "2 or more"),
        ({"a": {"learner.rl": 1}}, {}, "unknown key"),
    ],
)
def test_what_cannot_be_tested_is_refused(recipe, candidates, options, message):
    with pytest.raises(InputError, match=message):
        gate(recipe, candidates, **options)


def test_a_gate_that_seeks_only_gains_gives_up_on_a_candidate_that_is_not_ahead():
    behind, ahead = [0.1, -0.2, 0.0] * 2, [0.1, 0.2, -0.1] * 2
    assert [Gate("seed", 6, gives_up=True).decide(one).pairs for one in (behind, ahead)] == [3, 6]
    assert Gate("seed", 6).decide(behind).pairs == 6
