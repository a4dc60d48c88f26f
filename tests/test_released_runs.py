"""What the first release stored still opens and resumes."""

import shutil
from pathlib import Path

import pytest

from sapwood import InputError
from sapwood.doctor import diagnose
from sapwood.report import view
from sapwood.runs.folder import RunFolder
from sapwood.train import train
from tests.support.runs import files_of, metrics_of

STORED = Path(__file__).parent / "data" / "format-1"
THIRD_GRAD_NORM = 0.49013  # of stopped.toml, when that release ran it unbroken


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


@pytest.mark.parametrize("name", ["finished", "stopped"])
def test_it_opens_in_the_doctor_and_the_page(name):
    diagnosis = diagnose(name)
    assert (diagnosis.steps, diagnosis.episodes, diagnosis.notes) == (2, 8, ())
    page = view(name).read_text()
    assert {"finished": "First of", "stopped": "Knock 0"}[name] in page and "FAKE" not in page
    assert files_of(Path(name)) == files_of(STORED / name)


def test_a_finished_run_gives_its_result_and_can_be_made_longer():
    stored = train("finished.toml", out="finished", resume=True)
    assert (stored.steps, stored.before.tasks) == (2, 2)
    tasks = [episode.task.id for episode in RunFolder(Path("finished")).episodes("before")]
    longer = train("finished/recipe.yaml", out="finished", overrides={"steps": 3}, resume=True)
    assert (longer.steps, longer.before.success) == (3, stored.before.success)
    assert [episode.task.id for episode in RunFolder(Path("finished")).episodes("after")] == tasks
    assert metrics_of(Path("finished"))[:2] == metrics_of(STORED / "finished")


def test_a_stopped_run_goes_on_as_it_would_have_and_its_recipe_loses_the_secret():
    with pytest.raises(InputError, match=r"Pass --set env.api_key=\.\.\. --set env.stop_token=\.\.\.$"):
        train("stopped/recipe.yaml", out="stopped", resume=True)
    train("stopped.toml", out="stopped", resume=True)
    assert RunFolder(Path("stopped")).manifest().attempts[-1].from_step == 2
    assert metrics_of(Path("stopped"))[2]["grad_norm"] == pytest.approx(THIRD_GRAD_NORM, rel=1e-3)
    assert "FAKE" not in Path("stopped/recipe.yaml").read_text()


@pytest.mark.parametrize("name", ["weights.safetensors", "optimizer.safetensors", "state.json"])
def test_a_cut_or_missing_file_is_noticed_without_checksums(name):
    folder = RunFolder(Path("stopped"))
    path = folder.checkpoints()[2] / name
    path.write_bytes(path.read_bytes()[:-4])
    assert folder.last_intact_checkpoint() == 1
    path.unlink()
    assert folder.last_intact_checkpoint() == 1
