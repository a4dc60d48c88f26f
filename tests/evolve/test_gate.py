"""The gate's error rates on simulated trials, and its real arms."""

import json
import random
import subprocess
import sys

import pytest
from scipy import stats

from sapwood import InputError
from sapwood.evolve import evolve, gate
from sapwood.evolve.describe import describe_decision
from sapwood.runs.archive import Archive
from sapwood.stats.collapses import chance_of_no_gain
from sapwood.stats.gate import Gate, Pair
from tests.evolve.test_evolve import PROPOSERS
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
    rng, test = random.Random(0), Gate("seed", 8, candidates=5)
    assert sum(test.looks.values()) == pytest.approx(0.01)
    rounds = [
        [test.decide(rng.gauss(0, 0.1) for _ in range(8)).verdict for _ in range(5)] for _ in range(1000)
    ]
    assert 20 <= sum(verdicts != ["undecided"] * 5 for verdicts in rounds) <= 65


def test_the_smallest_gain_is_found_about_four_times_in_five():
    rng, test = random.Random(0), Gate("seed", 6)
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
    rng, test = random.Random(0), Gate("seed", budget)
    rate = gain / (base + gain)
    verdicts = [test.compare(collapsing(rng, base, gain, rate)).verdict for _ in range(300)]
    assert verdicts.count("better") <= 15


def test_nor_is_one_that_gains_a_little_on_most_tasks_and_loses_all_on_a_few():
    rng, test = random.Random(0), Gate("task", 200)
    verdicts = [test.decide(rng.choices([0.011, -1], [1, 0.011], k=200)).verdict for _ in range(300)]
    assert verdicts.count("better") <= 15 < verdicts.count("provisional")


def test_a_provisional_verdict_says_what_is_not_ruled_out_and_the_seeds_that_would_do():
    decision = Gate("seed", 6).compare([Pair(0.1, 0.5)] * 6)
    assert (decision.verdict, decision.pairs, decision.pairs_needed) == ("provisional", 6, 22)
    assert (1 - decision.collapse_rate) ** 6 == pytest.approx(0.02)
    assert "cannot rule out that 48% of them collapse" in describe_decision(decision, "seeds")
    verdicts = [Gate("seed", seeds).compare([Pair(0.1, 0.5)] * seeds).verdict for seeds in (21, 22)]
    assert verdicts == ["provisional", "better"]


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


def test_a_frozen_model_is_paired_by_task_after_a_forecast(tmp_path, caplog):
    (recipe := tmp_path / "r.toml").write_text(
        f"env = '{ENVS}:Exam'\nharness.max_turns = 1\nrollout.isolation = 'thread'"
    )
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


MARKS = """
def style(completions, **_):
    return [-20.0 if "Certainly" in str(completion) else -30.0 for completion in completions]
"""


@pytest.fixture
def marked(tmp_path):
    """A recipe whose one reward is below 0, and says nothing of correctness."""
    (tmp_path / "marks.py").write_text(MARKS)
    rows = [json.dumps({"prompt": f"Greet guest {number}."}) for number in range(300)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(rows))
    (path := tmp_path / "r.toml").write_text(
        "env = { name = 'marks.py:style', tasks = 'tasks.jsonl' }\nrollout.isolation = 'thread'"
    )
    with serving(lambda request: "Certainly" if "polite" in str(request) else "No") as seen:
        yield path, {"model": {"name": "m", "url": seen.url}}


def test_without_a_success_rate_it_goes_by_the_total_reward_and_says_so(marked):
    recipe, model = marked
    report = gate(recipe, {"polite": {"harness.instructions": "Be polite."}}, overrides=model, budget=20)
    decision = report.decisions["polite"]
    assert (decision.verdict, decision.gain, decision.measure) == ("better", 10, "reward")
    assert describe_decision(decision, "tasks").startswith("+10 in total reward (+")
    assert report.forecast.smallest_gain == pytest.approx(
        10 * Gate("task", report.budget).smallest_gain, abs=0.01
    )


def test_a_search_goes_by_it_too_and_a_failing_harness_gains_nothing(marked, tmp_path):
    recipe, model = marked
    settings = {"proposer": f"{PROPOSERS}:failing_or_polite", "frozen": True}
    overrides = model | {"evolve": settings | {"rounds": 1, "tasks": 2, "pairs": 20}}
    result = evolve(recipe, overrides=overrides, out=tmp_path / "e")
    assert [(one.verdict, one.decision.gain) for one in result.candidates] == [
        ("undecided", 0),
        ("better", 10),
    ]
    assert (result.before.outcome, result.after.outcome, result.after.success) == (-30, -20, None)

    (tmp_path / "marks.py").write_text(MARKS.replace("-30.0", "-300.0").replace("-20.0", "-200.0"))
    command = f"from sapwood.evolve import evolve; r = evolve({str(recipe)!r}, overrides={overrides!r}, "
    command += f"out={str(tmp_path / 'e')!r}, resume=True); print(r.before.outcome, r.after.outcome)"
    assert subprocess.check_output([sys.executable, "-c", command], text=True).split() == ["-300.0", "-200.0"]
    assert [sheet.scores for sheet in Archive.of(tmp_path / "e").sheets.values()] == [[], [], []]
