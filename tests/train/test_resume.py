import json
import random
import resource
import signal
import sys

import pytest

from sapwood import InputError, RunError
from sapwood.envs.user_files import user_files
from sapwood.learn.learner import Learner
from sapwood.runs.folder import RunFolder
from sapwood.runtime import tiny_cache
from sapwood.train import train
from tests.support.runs import at_step, files_of, history_of, metrics_of


class Crash(Exception):
    pass


def crash():
    raise Crash


def assert_like_an_unbroken_run(out, recipe, overrides=None):
    unbroken = out.with_name("unbroken")
    train(recipe, out=unbroken, overrides=overrides)
    assert history_of(out) == history_of(unbroken)
    assert [line["grad_norm"] for line in metrics_of(out)] == pytest.approx(
        [line["grad_norm"] for line in metrics_of(unbroken)], rel=1e-4
    )


@pytest.fixture
def crashed(recipe, tmp_path):
    """A run that logged step 3 and has the checkpoint of step 2."""
    with pytest.raises(Crash):
        train(recipe, out=tmp_path / "run", on_step=at_step(3, crash))
    return tmp_path / "run"


@pytest.mark.parametrize("overrides", [{}, {"model.lora_rank": 4}, {"algorithm.kl": 0.5}], ids=str)
@pytest.mark.parametrize("step", [1, 3])
def test_a_resumed_run_is_the_unbroken_one(recipe, tmp_path, overrides, step):
    with pytest.raises(Crash):
        out = tmp_path / "run"
        train(recipe, out=out, overrides=overrides, on_step=at_step(step, crash))
    assert not (out / "summary.json").exists()
    assert train(recipe, out=out, overrides=overrides, resume=True).steps == 4
    assert_like_an_unbroken_run(out, recipe, overrides)


def test_earlier_logs_are_set_aside_and_never_erased(recipe, crashed):
    with (crashed / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    before = files_of(crashed)
    train(recipe, out=crashed, resume=True)
    aside = files_of(crashed / "superseded" / "attempt-1")
    assert aside["step-000003.jsonl"] == before["episodes/step-000003.jsonl"]
    assert aside["metrics.jsonl"] == b"".join(before["metrics.jsonl"].splitlines(keepends=True)[2:])
    assert [line["step"] for line in metrics_of(crashed)] == [1, 2, 3, 4]


def test_ctrl_c_during_an_update_finishes_the_step_and_saves_it(recipe, tmp_path, monkeypatch):
    update = Learner.learn

    def interrupted(learner, *arguments):
        signal.raise_signal(signal.SIGINT)
        return update(learner, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "learn", interrupted)
        out = tmp_path / "run"
        train(recipe, out=out)
    assert list(RunFolder(out).checkpoints()) == [1]
    train(recipe, out=out, resume=True)
    assert_like_an_unbroken_run(out, recipe)


def test_a_full_disk_leaves_the_last_checkpoint_whole(recipe, tmp_path):
    out, limits, saved = tmp_path / "run", resource.getrlimit(resource.RLIMIT_FSIZE), {}

    def fill_the_disk():
        saved.update(files_of(out / "checkpoints"))
        half = len(saved["step-000002/weights.safetensors"]) // 2
        resource.setrlimit(resource.RLIMIT_FSIZE, (half, limits[1]))

    try:
        with pytest.raises(RunError, match=r"Could not write .*step-000004.*--resume"):
            train(recipe, out=out, overrides={"checkpoint.keep": 1}, on_step=at_step(2, fill_the_disk))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_of(out / "checkpoints") == saved
    train(recipe, out=out, resume=True)
    assert_like_an_unbroken_run(out, recipe)


def test_a_finished_run_is_left_alone_or_made_longer(recipe, tmp_path):
    overrides = {"learner.schedule": "constant"}
    out = tmp_path / "run"
    first = train(recipe, out=out, overrides=overrides | {"steps": 3})
    before = files_of(out)
    assert train(recipe, out=out, overrides=overrides | {"steps": 3}, resume=True) == first
    assert files_of(out) == before
    assert train(recipe, out=out, overrides=overrides, resume=True).steps == 4
    assert_like_an_unbroken_run(out, recipe, overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"seed": 1}, "was run with seed=0, not 1"), ({"steps": 1}, "has done 2 steps")],
)
def test_a_changed_recipe_is_refused(recipe, crashed, overrides, message):
    before = files_of(crashed)
    with pytest.raises(InputError, match=message):
        train(recipe, out=crashed, overrides=overrides, resume=True)
    assert files_of(crashed) == before


def test_changed_tasks_are_refused(recipe, crashed, tmp_path):
    from tests.support.chat import ENVS

    edited = tmp_path / "edited.py"
    edited.write_text(ENVS.read_text().replace('{"n": n}', '{"n": -n}'))
    with pytest.raises(InputError, match="tasks have changed"):
        train(recipe, out=crashed, overrides={"env.name": f"{edited}:Parity"}, resume=True)


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-000002/state.json"])
def test_a_newer_format_is_refused(recipe, crashed, file):
    (crashed / file).write_text(json.dumps(json.loads((crashed / file).read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="Upgrade Sapwood"):
        train(recipe, out=crashed, resume=True)


def test_a_damaged_checkpoint_with_none_before_it_is_named(recipe, crashed):
    (crashed / "checkpoints" / "step-000002" / "optimizer.safetensors").write_bytes(b"half")
    before = files_of(crashed)
    with pytest.raises(InputError, match="step-000002 is damaged"):
        train(recipe, out=crashed, resume=True)
    assert files_of(crashed) == before


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 0x10
    path.write_bytes(data)


def test_any_damage_to_any_file_of_a_checkpoint_is_noticed(recipe, tmp_path):
    train(recipe, out=tmp_path / "run", overrides={"algorithm.name": "ppo", "eval.tasks": 0})
    folder, rng = RunFolder(tmp_path / "run"), random.Random(0)
    files = sorted(folder.checkpoints()[4].iterdir())
    assert len(files) == 5 and folder.last_intact_checkpoint() == 4
    for path in files:
        whole = path.read_bytes()
        for place in (0, len(whole) - 2, *(rng.randrange(len(whole)) for _ in range(20))):
            flip(path, place)
            assert folder.last_intact_checkpoint() == 2, (path.name, place)
            path.write_bytes(whole[:place])
            assert folder.last_intact_checkpoint() == 2, (path.name, place)
            path.write_bytes(whole)
        path.unlink()
        assert (folder.last_intact_checkpoint(), folder.last_intact_checkpoint(before=2)) == (2, 0)
        path.write_bytes(whole)


def test_the_checkpoint_before_a_damaged_one_is_used_and_nothing_is_lost(recipe, tmp_path, caplog):
    longer = {"learner.schedule": "constant", "steps": 5}
    out = tmp_path / "run"
    train(recipe, out=out, overrides=longer | {"steps": 4})
    flip(out / "checkpoints/step-000004/weights.safetensors", -1)
    damaged = files_of(out / "checkpoints/step-000004")
    train(recipe, out=out, overrides=longer, resume=True)
    assert "step-000004 is damaged (weights.safetensors fails its checksum)" in caplog.text
    assert RunFolder(out).manifest().attempts[-1].from_step == 2
    assert files_of(out / "superseded/attempt-1/step-000004") == damaged
    assert_like_an_unbroken_run(out, recipe, longer)


GRADED = {
    "judged.py": """
import json, pathlib
from tests.support.envs import Parity

class Judged(Parity):
    def verify(self, task):
        from marks_of_the_judge import MARK
        extra = json.loads((pathlib.Path(__file__).parent / "extra.json").read_text())
        return MARK + extra + 0.125
""",
    "marks_of_the_judge.py": "MARK = 0.125",
    "extra.json": "0.125",
}


@pytest.mark.parametrize("changed", [*GRADED, None])
def test_before_and_after_are_scored_by_the_same_grader(recipe, tmp_path, changed):
    for name, text in GRADED.items():
        (tmp_path / name).write_text(text)
    overrides = {"env.name": f"{tmp_path}/judged.py:Judged", "steps": 1, "rollout.isolation": "thread"}
    out = tmp_path / "run"
    first = train(recipe, out=out, overrides=overrides)
    played = (out / "episodes/before.jsonl").read_bytes()
    if changed:
        (tmp_path / changed).write_text(GRADED[changed].replace("0.125", "0.5"))
    sys.modules.pop("marks_of_the_judge")
    second = train(recipe, out=out, overrides=overrides | {"steps": 2}, resume=True)
    sys.modules.pop("marks_of_the_judge")
    sys.path.remove(str(tmp_path))
    assert first.before.success == 0.375
    assert second.before.success == second.after.success == (0.75 if changed else 0.375)
    aside = out / "superseded/attempt-1/before.jsonl"
    assert aside.read_bytes() == played if changed else not aside.exists()


def test_a_run_of_tiny_keeps_its_start_and_needs_no_cache(recipe, toy_model, tmp_path, monkeypatch):
    overrides = {"model.name": "tiny", "steps": 1, "eval.tasks": 0}
    monkeypatch.setattr(tiny_cache, "tiny_model", lambda run: toy_model)
    out = tmp_path / "run"
    train(recipe, out=out, overrides=overrides)
    assert files_of(out / "start") == files_of(toy_model)
    monkeypatch.setattr(tiny_cache, "tiny_model", lambda run: crash())
    assert train(recipe, out=out, overrides=overrides | {"steps": 2}, resume=True).steps == 2


def test_what_an_environment_writes_is_no_part_of_its_grader(tmp_path):
    code = """
HERE = Path(__file__).parent
SAMPLES = HERE / "samples.jsonl"
open(SAMPLES, mode="a"), (HERE / "last.txt").write_text(open("key.json").read()), FileHandler("env.log")
"""
    for name in ("samples.jsonl", "last.txt", "key.json", "env.log", "env.py"):
        (tmp_path / name).write_text(code)
    assert {path.name for path in user_files([tmp_path / "env.py"])} == {"env.py", "key.json"}
