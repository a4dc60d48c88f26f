"""An automatic split keeps each kind of task at its share, and a stored run keeps the split that it had."""

import random
from collections import Counter

import pytest
import yaml

from sapwood import InputError, Task
from sapwood.config.loader import load_recipe, with_stored_tasks_version
from sapwood.config.settings import EnvSettings
from sapwood.envs.catalog import find_env
from sapwood.envs.datasets.splits import split_tasks
from sapwood.envs.datasets.task_set import load_tasks
from sapwood.runs.folder import write_recipe
from tests.support.files import write_jsonl

TEMPLATES = {
    "sum": "Add {} and {}.",
    "first": "{} or {}: tell me which of these two comes first in the dictionary, and say nothing else.",
    "joined": "Write {} and {} as one word.",
}


def split(tmp_path, rows, version=2):
    write_jsonl(tmp_path / "t.jsonl", rows)
    return load_tasks(find_env(EnvSettings(name="qa", tasks=str(tmp_path / "t.jsonl"))), version)


def words(rng, count):
    return ["".join(rng.choices("bcdfghklmnprst", k=6)) for _ in range(count)]


def held_out(task_set, column):
    return Counter(task.data[column] for task in task_set.split("test"))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("column", ["data_source", "told_only_by_the_wording"])
@pytest.mark.parametrize("counts", [(15, 15, 0), (70, 10, 20), (900, 30, 70)])
def test_each_kind_has_its_share_of_the_test_tasks(tmp_path, seed, column, counts):
    rng = random.Random(seed)
    rows = [
        {"question": TEMPLATES[kind].format(*words(rng, 2)), "answer": words(rng, 1)[0], column: kind}
        for kind, count in zip(TEMPLATES, counts, strict=True)
        for _ in range(count)
    ]
    tasks = split(tmp_path, rows)
    assert [held_out(tasks, column)[kind] for kind in TEMPLATES] == pytest.approx(
        [n / 5 for n in counts], abs=1
    )
    assert len(tasks.split("test")) == sum(counts) // 5
    rng.shuffle(rows)
    again = split(tmp_path, rows)
    assert {t.data["question"]: t.split for t in again.tasks} == {
        t.data["question"]: t.split for t in tasks.tasks
    }


@pytest.mark.parametrize("seed", range(3))
def test_each_class_has_its_share_too(tmp_path, seed):
    rng = random.Random(seed)
    rows = [{"question": " ".join(words(rng, 9)), "answer": "spam" if n < 10 else "ham"} for n in range(100)]
    assert held_out(split(tmp_path, rows), "answer") == {"spam": 2, "ham": 18}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_kind_is_told_by_a_nested_column_or_one_of_any_name(tmp_path, seed, is_nested):
    rng = random.Random(seed)
    kinds = "a" * 70 + "b" * 20 + "c" * 10
    labels = [{"extra_info": {"category": kind}} if is_nested else {"skill": kind} for kind in kinds]
    rows = [{"question": " ".join(words(rng, 9)), "answer": n} | label for n, label in enumerate(labels)]
    tests = split(tmp_path, rows).split("test")
    assert Counter(kinds[task.data["answer"]] for task in tests) == {"a": 14, "b": 4, "c": 2}


def letters(tmp_path, train, test, **only_in_test):
    for name, answers, more in ("train", train, {}), ("test", test, only_in_test):
        rows = [
            {"question": f"{name} {n}", "choices": ["w", "x", "y", "z"], "answer": answer} | more
            for n, answer in enumerate(answers)
        ]
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    settings = EnvSettings(name="qa", tasks=f"{tmp_path}/train.jsonl", test_tasks=f"{tmp_path}/test.jsonl")
    return "".join(task.data["answer"] for task in load_tasks(find_env(settings)).tasks)


@pytest.mark.parametrize("more", [{}, {"note": "unread"}])
def test_the_test_file_is_read_as_the_training_file_is(tmp_path, more):
    assert letters(tmp_path, [1, 4], [1, 2], **more) == "ADAB"
    assert letters(tmp_path, [1, 2], [1, 4], **more) == "ABAD"
    assert letters(tmp_path, [0, 3], [1, 2], **more) == "ADBC"
    assert letters(tmp_path, ["A", "D"], [0, 2], **more) == "ADAC"


@pytest.mark.parametrize(
    ("train", "test", "more"),
    [([0, 3], [1, 4], {}), ([0, 3] * 100, [1, 4], {}), ([1, 4], [1, 2], {"context": "Read this."})],
)
def test_files_whose_integers_mean_different_options_are_refused(tmp_path, train, test, more):
    with pytest.raises(
        InputError, match=r"answer_(index|number)=answer or env\.columns\.answer_(index|number)"
    ):
        letters(tmp_path, train, test, **more)


def test_an_environments_own_tasks_are_split_by_their_labels():
    rng = random.Random(0)
    tasks = [Task(str(n), {"text": words(rng, 5), "kind": "abcde"[n % 5]}) for n in range(50)]
    assert Counter(t.data["kind"] for t in split_tasks(tasks, []) if t.split == "test") == dict.fromkeys(
        "abcde", 2
    )


def test_near_duplicates_stay_together_across_kinds(tmp_path):
    rng = random.Random(0)
    texts = [" ".join(words(rng, 12)) for _ in range(50)]
    rows = [{"question": f"{text} {kind}", "answer": text, "source": kind} for text in texts for kind in "ab"]
    tasks = split(tmp_path, rows)
    assert len({(task.data["answer"], task.split) for task in tasks.tasks}) == 50
    assert held_out(tasks, "source") == {"a": 10, "b": 10}


def test_a_few_more_tasks_move_few_from_training_to_test(tmp_path):
    rng = random.Random(0)
    rows = [{"question": " ".join(words(rng, 9)), "answer": n, "type": n % 4} for n in range(520)]
    before, after = ({task.id for task in split(tmp_path, rows[:n]).split("train")} for n in (500, 520))
    assert len(before - after) <= 10


def test_the_first_version_reads_and_splits_as_it_always_did(tmp_path):
    rows = [
        {
            "question": f"Add {n} and {n * n}.",
            "prompt": f"Say {n} + {n * n}",
            "choices": ["a", "b"],
            "solution": str(n),
            "final_answer": "x",
            "subject": "ab"[n % 4 == 0],
        }
        for n in range(30)
    ]
    tasks = split(tmp_path, rows, version=1)
    assert [task.id for task in tasks.split("test")] == ["4", "11", "14", "18", "24", "30"]
    assert tasks.digest == "7352c136f9855580"  # as in the run.json of a run that was stored then


def test_a_recipe_that_was_stored_without_a_version_has_the_first(tmp_path):
    recipe = load_recipe("math")
    stored = tmp_path / "recipe.yaml"
    assert with_stored_tasks_version(recipe, stored).tasks_version == 2
    write_recipe(stored, recipe)
    assert load_recipe(stored).tasks_version == 2
    values = yaml.safe_load(stored.read_text())
    del values["tasks_version"]
    stored.write_text(yaml.safe_dump(values))
    assert load_recipe(stored).tasks_version == with_stored_tasks_version(recipe, stored).tasks_version == 1
