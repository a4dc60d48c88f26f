"""A provisional change is watched while the run trains with it, and undone if the run collapses."""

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
from tests.support.runs import history_of
from tests.support.searches import PROPOSERS, TRUNCATED

# Its one proposal stops all learning.
USELESS = {"evolve.proposer": f"{PROPOSERS}:useless", "evolve.steps": 2, "evolve.rounds": 1}


@pytest.fixture(autouse=True)
def lucky_gate(monkeypatch):
    """The candidate scores 0.95 in each seed, and its parent 0.6."""

    def scripted(arm, pairs, _):
        score = 0.95 if arm.training_run.recipe.learner.lr == 1e-9 else 0.6
        for _ in range(len(arm.results.scores), pairs):
            arm.results.add([[score]], 24, Usage())

    monkeypatch.setattr(TrainedArm, "score_up_to", scripted)


def test_a_run_that_collapses_ends_as_it_would_have_without_the_change(lock, tmp_path):
    changes = {"env.length": 2, "steps": 3}
    out = tmp_path / "e"
    result = evolve(lock, out=out, overrides=USELESS | changes)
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
    assert history_of(out / "run") == history_of(tmp_path / "plain")


def test_a_run_that_holds_is_checked_ever_more_seldom_and_keeps_the_change(lock, tmp_path, monkeypatch):
    monkeypatch.setattr(CollapseMonitor, "_score_checkpoint", lambda *_: [1.0] * 7 + [0.0])
    result = evolve(lock, out=tmp_path / "e", overrides=USELESS | {"evolve.steps": 1, "steps": 5})
    (candidate,) = result.candidates
    assert (candidate.verdict, candidate.adopted, list(candidate.watched)) == (
        "provisional",
        True,
        [1, 2, 4, 5],
    )
    assert len(history_of(tmp_path / "e/run")) == 5


def test_a_late_collapse_goes_back_to_where_the_change_began(lock, tmp_path, monkeypatch):
    monkeypatch.setattr(CollapseMonitor, "_score_checkpoint", lambda _, step, floor: [float(step < 6)] * 8)
    changes = {"evolve.proposer": f"{PROPOSERS}:useless_later", "evolve.every": 2, "checkpoint.keep": 1}
    steps = []
    result = evolve(
        lock,
        out=tmp_path / "e",
        overrides=USELESS | changes,
        on_step=lambda report: steps.append(report.step),
    )
    assert [candidate.verdict for candidate in result.candidates] == ["undone"]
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
        out = tmp_path / "run"
        heal(lock, out=out, overrides=TRUNCATED | USELESS)
    with pytest.raises(RunError, match=r"Candidate 1, undone: .* a success of 0%, against a success of 60%"):
        heal(lock, out=out, overrides=TRUNCATED | USELESS, resume=True)
    assert (load_recipe(out / "recipe.yaml").learner.lr, Archive.of(out).lineage) == (3e-3, [])
