"""`[pool]`: which training tasks a run keeps."""

import pytest

from sapwood import InputError
from sapwood.runs.folder import RunFolder
from sapwood.train import train
from tests.support.chat import METHODS


def test_a_pool_drops_unsound_tasks_and_a_resume_keeps_it(recipe, tmp_path):
    overrides = {
        "env.name": f"{METHODS}:Mixed",
        "pool": {"solvable": True, "strong_verifier": True, "tasks": 3},
    }
    out = tmp_path / "run"
    train(recipe, overrides=overrides, out=out)
    pool = RunFolder(out).pool()
    assert (pool.dropped["solvable"], pool.dropped["strong_verifier"]) == (("broken4",), ("lax5", "free6"))
    assert len(pool.kept) == 3 and pool.variety == pytest.approx(3)
    train(recipe, overrides=overrides | {"steps": 6}, out=out, resume=True)
    played = {e.task.id for step in range(1, 7) for e in RunFolder(out).episodes(f"step-{step:06d}")}
    assert played == set(pool.kept)

    (out / "pool.json").write_text('{"format": 2, "shards": []}')
    with pytest.raises(InputError, match="has format 2"):
        RunFolder(out).pool()


def test_a_pool_keeps_a_band_of_measured_success_or_says_that_none_is_left(recipe, tmp_path):
    mixed = {"env.name": f"{METHODS}:Mixed", "steps": 1, "pool.rollouts": 4}
    with pytest.raises(InputError, match=r"pool\.success leaves none"):
        train(recipe, overrides=mixed | {"pool.success": [0.1, 0.4]}, out=tmp_path / "run")
    train(recipe, overrides=mixed | {"pool.success": [0.5, 1]}, out=tmp_path / "run")
    assert RunFolder(tmp_path / "run").pool().kept == ("lax5", "free6")
