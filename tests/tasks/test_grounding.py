"""The environment `grounding`."""

import json
from dataclasses import replace

import pytest

from sapwood import Action, InputError, ToolCall
from sapwood.config.settings import EnvSettings
from sapwood.envs.catalog import find_env
from sapwood.envs.datasets.task_set import load_tasks
from sapwood.envs.files import read_tasks
from sapwood.tasks.grounding import Grounding
from sapwood.tasks.grounding.boxes import Box
from sapwood.train import check
from tests.support.vision import noise


def test_iou():
    assert Box(0, 0, 2, 2).iou(Box(1, 1, 3, 3)) == pytest.approx(1 / 7)
    assert Box(0, 0, 1, 1).iou(Box(2, 2, 3, 3)) == 0


def call(env, name, *box):
    return env.step(Action("", (ToolCall(name, Box(*box)._asdict()),)))


def test_a_crop_of_the_true_box_shows_the_thing_and_an_answer_earns_its_overlap():
    env = Grounding(grid=8)
    task = next(task for task in env.tasks() if task.data["query"] == "the red rectangle")
    env.reset(task, 0)
    left, top, right, bottom = env.reference(task)[0].arguments.values()
    (part,) = call(env, "crop", left, top, right, bottom).images
    assert (part.width, part.height) == (32 * (right - left), 32 * (bottom - top))
    assert (Box(*task.data["box"]).area, (255, 0, 0)) in part.pixels().getcolors()
    for bad in [(3, 3, 3, 5), (5, 5, 3, 3), (0, 0, 9, 8), (-1, 0, 2, 2)]:
        assert call(env, "answer", *bad).status == "invalid"
    assert env.verify(task).success == 0
    assert call(env, "answer", 0, 0, 8, 8).done
    assert env.verify(task).success == (right - left) * (bottom - top) / 64


def test_grounding_reads_a_file_of_ones_own(tmp_path):
    (tmp_path / "a.png").write_bytes(noise(1, 200, 100).file)
    file = tmp_path / "boxes.csv"
    file.write_text('file_name,phrase,bbox\na.png,a cat,"[20, 10, 100.2, 50]"\n')
    env = Grounding()
    (task,) = read_tasks(str(file), Grounding.columns, {})
    assert env.reset(task, 0) == [noise(1, 200, 100), "Where is a cat?"]
    assert list(env.reference(task)[0].arguments.values()) == [10, 10, 50, 50]
    with pytest.raises(InputError, match="leaves its picture"):
        env.reset(replace(task, data=task.data | {"box": [0, 0, 300, 50]}), 0)
    for box in ([20, 10, 15, 50], [0.1, 0.1, 0.5, 0.5], "left", [1, 2, 3]):
        file.write_text(f'image,query,box\na.png,a cat,"{box}"\n')
        with pytest.raises(InputError, match=r"line 2 has the box.*in pixels"):
            read_tasks(str(file), Grounding.columns, {})
    file = tmp_path / "boxes.jsonl"
    file.write_text(json.dumps({"image": "b.png", "query": "a", "box": [0, 0, 1, 1]}))
    with pytest.raises(InputError, match=r"'b\.png', which is no file"):
        read_tasks(str(file), Grounding.columns, {})


def test_a_folder_of_pictures_keeps_its_splits_when_it_moves(tmp_path):
    folder = tmp_path / "here"
    folder.mkdir()
    for number in range(40):  # each twice, under two names
        (folder / f"{number}.png").write_bytes(noise(number % 20).file)
    (folder / "t.csv").write_text(
        "image,query,box\n" + "".join(f"{n}.png,no. {n},0 0 8 8\n" for n in range(40))
    )

    def load(place):
        return load_tasks(find_env(EnvSettings(name="grounding", tasks=str(place / "t.csv"))))

    before = load(folder)
    splits = [task.split for task in before.tasks]
    digest = before.digest
    after = load(folder.rename(tmp_path / "there"))
    assert ([task.split for task in after.tasks], after.digest) == (splits, digest)
    assert splits[:20] == splits[20:] and "test" in splits


def test_check_finds_grounding_sound():
    report = check("vision", overrides={"check.tasks": 30})
    assert (report.reference_success, report.empty_success, list(report.findings)) == (1, 0, [])
    assert 0.1 < report.best_constant_success < 0.3
