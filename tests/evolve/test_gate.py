"""`sapwood.evolve.gate`: real arms, the forecast, and the words for a decision."""

import json
import subprocess
import sys

import pytest

from sapwood import InputError
from sapwood.evolve import evolve, gate
from sapwood.evolve.describe import describe_decision
from sapwood.runs.archive import Archive
from sapwood.stats.gate import Gate, Pair
from tests.support.chat import ENVS
from tests.support.searches import PROPOSERS
from tests.support.server import serving


def test_a_provisional_verdict_says_what_is_not_ruled_out_and_the_seeds_that_would_do():
    decision = Gate("seed", 6).compare([Pair(0.1, 0.5)] * 6)
    assert (decision.verdict, decision.pairs, decision.pairs_needed) == ("provisional", 6, 22)
    assert (1 - decision.collapse_rate) ** 6 == pytest.approx(0.02)
    assert "cannot rule out that 48% of them collapse" in describe_decision(decision, "seeds")
    verdicts = [Gate("seed", seeds).compare([Pair(0.1, 0.5)] * seeds).verdict for seeds in (21, 22)]
    assert verdicts == ["provisional", "better"]


def test_a_frozen_model_is_paired_by_task_after_a_forecast(tmp_path, caplog):
    recipe = tmp_path / "r.toml"
    recipe.write_text(f"env = '{ENVS}:Arithmetic'\nharness.max_turns = 1\nrollout.isolation = 'thread'")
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
    exam = {"env.name": f"{ENVS}:Arithmetic", "eval.tasks": 4}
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
    path = tmp_path / "r.toml"
    path.write_text("env = { name = 'marks.py:style', tasks = 'tasks.jsonl' }\nrollout.isolation = 'thread'")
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
    assert [(candidate.verdict, candidate.decision.gain) for candidate in result.candidates] == [
        ("undecided", 0),
        ("better", 10),
    ]
    assert (result.before.outcome, result.after.outcome, result.after.success) == (-30, -20, None)

    (tmp_path / "marks.py").write_text(MARKS.replace("-30.0", "-300.0").replace("-20.0", "-200.0"))
    command = f"from sapwood.evolve import evolve; r = evolve({str(recipe)!r}, overrides={overrides!r}, "
    command += f"out={str(tmp_path / 'e')!r}, resume=True); print(r.before.outcome, r.after.outcome)"
    assert subprocess.check_output([sys.executable, "-c", command], text=True).split() == ["-300.0", "-200.0"]
    assert [sheet.scores for sheet in Archive.of(tmp_path / "e").sheets.values()] == [[], [], []]
