"""`sapwood train --heal`."""

import re

import pytest

from sapwood import RunError
from sapwood.config.loader import load_recipe
from sapwood.evolve import heal
from sapwood.evolve.candidates.drafter import RoundDrafter
from sapwood.runs.folder import RunFolder
from sapwood.train import train
from tests.support.runs import history_of
from tests.support.searches import PROPOSERS, TRUNCATED


def killed(*_):
    raise KeyboardInterrupt


def test_it_goes_back_and_on_with_the_fix_and_changes_no_verifier_or_task(lock, tmp_path):
    steps = []
    out = tmp_path / "run"
    result = heal(lock, out=out, overrides=TRUNCATED, on_step=lambda report: steps.append(report.step))
    assert result.changes == {"harness.max_turn_tokens": 4} and steps == [1, 2, 3, *range(1, 7)]
    assert (result.summary.before.success, result.summary.after.success) == (0, 1)
    first, last = (attempt.parts for attempt in RunFolder(out).manifest().attempts)
    assert (first.verifier, first.tasks, first.state) == (last.verifier, last.tasks, last.state)
    assert load_recipe(out / "recipe.yaml").harness.max_turn_tokens == 4
    assert len(history_of(out / "superseded/attempt-1")) == 3


def test_a_kill_between_the_verdict_and_the_way_back_loses_nothing(lock, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "roll_back", killed)
        heal(lock, out=tmp_path / "run", overrides=TRUNCATED)
    for _ in range(2):
        result = heal(lock, out=tmp_path / "run", overrides=TRUNCATED, resume=True)
        assert (len(result.candidates), result.summary.after.success, len(history_of(tmp_path / "run"))) == (
            1,
            1,
            6,
        )


def test_a_search_that_began_after_the_last_step_is_resumed(lock, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RoundDrafter, "propose", killed)
        heal(lock, out=tmp_path / "run", overrides=TRUNCATED | {"steps": 2})
    assert (
        heal(
            lock, out=tmp_path / "run", overrides=TRUNCATED | {"steps": 2}, resume=True
        ).summary.after.success
        == 1
    )


def test_it_goes_back_no_further_than_the_leading_cause_needs(lock, tmp_path, caplog):
    changes = {"env.length": 1, "steps": 40, "evolve.rollouts": 1, "checkpoint.keep": 9}
    with pytest.raises(RunError, match="No setting or layer was tried"):
        layers = [{"kind": "block", "contains": "echo", "since": 23}]
        heal(lock, out=tmp_path / "run", overrides=changes | {"layers": layers})
    assert re.search("from the weights of step [12]0", caplog.text)


def test_if_nothing_passes_it_stops_says_what_was_tried_and_can_go_on(lock, tmp_path):
    changes = TRUNCATED | {"evolve.proposer": f"{PROPOSERS}:useless", "evolve.steps": 1}
    with pytest.raises(RunError, match=r"(?s)after step 3 for truncation.*undecided: learner\.lr=1e-09"):
        out = tmp_path / "run"
        heal(lock, out=out, overrides=changes)
    assert train(out / "recipe.yaml", out=out, resume=True).steps == len(history_of(out)) == 6


def test_a_sound_run_is_left_as_it_would_have_been(lock, tmp_path):
    result = heal(lock, out=tmp_path / "healed", overrides={"env.length": 1})
    train(lock, out=tmp_path / "plain", overrides={"env.length": 1})
    assert (result.candidates, result.rollouts) == ((), 0)
    assert history_of(tmp_path / "healed") == history_of(tmp_path / "plain")
