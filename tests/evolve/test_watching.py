"""A provisional change is watched while the run trains with it, and undone if the run collapses."""

import json

import pytest

from sapwood import RunError
from sapwood.config.loader import load_recipe
from sapwood.core.usage import Usage
from sapwood.evolve import evolve, heal
from sapwood.evolve.collapse_monitor import CollapseMonitor
from sapwood.evolve.experiments.arms import TrainedArm
from sapwood.runs.archive import Archive
from sapwood.runs.folder import RunFolder
from sapwood.train import train
from tests.evolve.test_evolve import PROPOSERS
from tests.evolve.test_heal import CUT
from tests.support.runs import course_of

# Its one proposal stops all learning.
USELESS = {"evolve.proposer": f"{PROPOSERS}:useless", "evolve.steps": 2, "evolve.rounds": 1}


@pytest.fixture(autouse=True)
def lucky_gate(monkeypatch):
    """The candidate scores 0.95 in each seed, and its parent 0.6."""

    def scripted(arm, units, _):
        score = 0.95 if arm.training_run.recipe.learner.lr == 1e-9 else 0.6
        for _ in range(len(arm.results.scores), units):
            arm.results.add([[score]], 24, Usage())

    monkeypatch.setattr(TrainedArm, "score_up_to", scripted)


def test_a_run_that_collapses_ends_as_it_would_have_without_the_change(lock, tmp_path):
    changes = {"env.length": 2, "steps": 3}
    result = evolve(lock, out=(out := tmp_path / "e"), overrides=USELESS | changes)
    (candidate,) = result.candidates
    assert (candidate.decision.verdict, candidate.verdict, candidate.adopted) == (
        "provisional",
        "undone",
        False,
    )
    assert "After step 2 the run had a success of" in candidate.problem and result.changes == {}
    assert (
        load_recipe(out / "winner.yaml").learner.lr == load_recipe(out / "run/recipe.yaml").learner.lr == 3e-3
    )
    train(lock, out=tmp_path / "plain", overrides=changes)
    assert course_of(out / "run") == course_of(tmp_path / "plain")


def test_a_run_that_holds_is_checked_ever_more_seldom_and_keeps_the_change(lock, tmp_path, monkeypatch):
    monkeypatch.setattr(CollapseMonitor, "_score_checkpoint", lambda *_: [1.0] * 7 + [0.0])
    result = evolve(lock, out=tmp_path / "e", overrides=USELESS | {"evolve.steps": 1, "steps": 5})
    (candidate,) = result.candidates
    assert (candidate.verdict, candidate.adopted, list(candidate.watched)) == (
        "provisional",
        True,
        [1, 2, 4, 5],
    )
    assert len(course_of(tmp_path / "e/run")) == 5


def test_a_late_collapse_goes_back_to_where_the_change_began(lock, tmp_path, monkeypatch):
    monkeypatch.setattr(CollapseMonitor, "_score_checkpoint", lambda _, step, floor: [float(step < 6)] * 8)
    changes = {"evolve.proposer": f"{PROPOSERS}:useless_later", "evolve.every": 2, "checkpoint.keep": 1}
    steps = []
    result = evolve(
        lock, out=tmp_path / "e", overrides=USELESS | changes, on_step=lambda r: steps.append(r.step)
    )
    assert [one.verdict for one in result.candidates] == ["undone"]
    assert steps == [1, 2, 3, 4, 5, 6, 3, 4, 5, 6]


@pytest.mark.parametrize("is_killed_after", [False, True])
def test_healing_undoes_it_too_whenever_it_is_killed(lock, tmp_path, monkeypatch, is_killed_after):
    roll_back = RunFolder.roll_back

    def killed(folder, step, recipe):
        is_undoing = recipe.learner.lr != 1e-9
        if is_killed_after or not is_undoing:
            roll_back(folder, step, recipe)
        if is_undoing:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "roll_back", killed)
        heal(lock, out=(out := tmp_path / "run"), overrides=CUT | USELESS)
    with pytest.raises(RunError, match=r"Candidate 1, undone: .* a success of 0%, against a success of 60%"):
        heal(lock, out=out, overrides=CUT | USELESS, resume=True)
    assert (load_recipe(out / "recipe.yaml").learner.lr, Archive.of(out).lineage) == (3e-3, [])


def test_an_archive_of_format_1_opens_with_its_winner_and_is_saved_as_format_2(tmp_path):
    decision = {"verdict": "better", "gain": 0.2, "interval": [0.1, 0.3], "pairs": 6}
    candidate = {"id": 1, "parent": 0, "reason": "", "changes": {"seed": 1}, "verdict": "better"}
    drafted = {"step": 0, "steps": 3, "parent": 0, "findings": [], "success": 0.1, "rollouts": 32}
    drafted["candidates"] = [candidate | {"decision": decision, "adopted": True}]
    sheets = {"1 from 0 for 3": {"scores": [[1.0, None]], "rollouts": 2}}
    stored = {"format": 1, "own_layers": 0, "rounds": [drafted], "sheets": sheets}
    (tmp_path / "archive.json").write_text(json.dumps(stored))
    Archive.of(tmp_path).save(tmp_path)
    archive = Archive.of(tmp_path)
    assert (archive.format, archive.changes, archive.rollouts) == (2, {"seed": 1}, 34)
    assert archive.candidates[0].decision.measure == "success"
