"""The plan that sets suspect tasks aside. tests/evolve/test_repairs.py has the repairs."""

import pytest

from sapwood import InputError, RunError
from sapwood.runs.folder import RunFolder
from sapwood.train import train
from tests.support.faulty_libraries import LOOKING, VAGUE, quick_keys, world
from tests.support.runs import metrics_of


@pytest.fixture
def quick(toy_model):
    return quick_keys(toy_model)


def test_only_a_world_is_tested(quick, tmp_path):
    with pytest.raises(InputError, match="tests a world"):
        train("echoverse", overrides=quick | {"env.name": "rooms"}, out=tmp_path)


def test_training_sets_a_suspect_task_aside(quick, tmp_path):
    train(
        "echoverse", overrides=quick | world("Small", VAGUE) | {"algorithm.tasks_per_step": 8}, out=tmp_path
    )
    played = {
        episode.task.data["template"] for step in (1, 2) for episode in RunFolder(tmp_path).episodes(step)
    }
    assert len(played) > 1 and "lend" not in played
    assert all(line["set_aside/task_text"] > 0 and line["blamed/agent"] == 1 for line in metrics_of(tmp_path))


def test_an_episode_that_breaks_a_tool_teaches_nothing_and_its_task_stays_aside(quick, tmp_path):
    keys = quick | world("Brittle") | LOOKING | {"algorithm.tasks_per_step": 2}
    train("echoverse", overrides=keys | {"steps": 1}, out=tmp_path)
    train("echoverse", overrides=keys | {"steps": 6}, out=tmp_path, resume=True)
    aside = [line["set_aside/tool"] for line in metrics_of(tmp_path)]
    assert aside[:2] == [2, 4] and aside != sorted(aside)  # when none was left, they came back
    lines = metrics_of(tmp_path)
    assert all(line["blamed/tool"] == 1 and not line["grad_norm"] for line in lines)


def test_a_run_stops_if_every_task_has_a_fault(quick, tmp_path):
    with pytest.raises(RunError, match="Every task"):
        train("echoverse", overrides=quick | world("Vague"), out=tmp_path)
