"""Several environments in one run, and a task set that is only evaluated."""

import random
from collections import Counter
from itertools import islice

import pytest

from sapwood import Task
from sapwood.rollout.task_order import TaskDataset, task_stream
from sapwood.runs.folder import RunFolder
from sapwood.train import train
from tests.support.chat import ENVS
from tests.support.runs import files_of, history_of, metrics_of


@pytest.mark.parametrize("seed", range(5))
def test_a_mix_keeps_its_shares_at_every_step_however_the_steps_are_cut(seed):
    rng = random.Random(seed)
    tasks = [Task(str(n), {}) for n in range(7)]
    datasets = [TaskDataset(tasks, label, rng.uniform(0.1, 3)) for label in "abc"]

    def order_of(steps, size):
        return [
            (env, task.id)
            for s in range(steps)
            for env, task in islice(task_stream(datasets, 0, s * size), size)
        ]

    order = order_of(40, 3)
    assert order == order_of(1, 120)
    for end in range(1, 121):
        counts = Counter(env for env, _ in order[:end])
        assert all(
            abs(counts[d.env] - end * d.weight / sum(d.weight for d in datasets)) < 1.01 for d in datasets
        )
    assert max(Counter(task for env, task in order if env == "a").values()) <= counts["a"] // 7 + 1


def test_a_mixed_run_reports_each_part_tracks_another_domain_and_resumes(recipe, tmp_path):
    lines = [line for line in recipe.read_text().splitlines() if "env.name" not in line]
    recipe.write_text(
        "\n".join(lines)
        + f"""
        eval = {{ every = 2, ood = {{ name = '{ENVS}:Menu', size = 3, api_key = 'k-12345' }} }}
        env.mix.often = {{ name = '{ENVS}:Parity', weight = 3, api_key = 'k-12345' }}
        env.mix.directory = {{ hops = 1 }}
        """
    )
    settings = {"eval.tasks": 5, "learner.schedule": "constant"}
    summary = train(recipe, overrides=settings, out=tmp_path / "run")
    folder = RunFolder(tmp_path / "run")
    metrics = metrics_of(tmp_path / "run")
    played = Counter(e.env for step in range(1, 5) for e in folder.episodes(f"step-{step:06d}"))
    assert played == {"often": 24, "directory": 8}
    assert set(summary.after.envs) == {"often", "directory"} and "env/often" in metrics[0]
    assert ["eval/ood_success" in line for line in metrics] == [False, True, False, True]
    assert (metrics[3]["eval/success"], metrics[3]["eval/ood_success"]) == (
        summary.after.success,
        summary.ood_after.success,
    )
    assert summary.ood_before.tasks == 5 and b"k-12345" not in b"".join(files_of(folder.path).values())

    train(recipe, overrides=settings | {"steps": 2}, out=tmp_path / "broken")
    resumed = train(recipe, overrides=settings, out=tmp_path / "broken", resume=True)
    assert (
        history_of(tmp_path / "broken") == history_of(folder.path) and resumed.ood_after == summary.ood_after
    )
