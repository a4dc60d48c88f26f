"""Sampling plans: which episodes to play. A plan depends on the seed and the step alone."""

import functools
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sapwood.core.digest import derive_seed
from sapwood.core.episode import Episode, Group
from sapwood.core.task import Task


@dataclass(frozen=True)
class Assignment:
    id: str
    group_id: str
    task: Task
    seed: int


def training_plan(
    tasks: Sequence[Task], *, seed: int, step: int, tasks_per_step: int, group_size: int
) -> list[Assignment]:
    """Groups for the next tasks of a shuffled epoch. With no cursor to save, a resumed run cannot drift."""
    plan: list[Assignment] = []
    for slot in range(tasks_per_step):
        epoch, place = divmod((step - 1) * tasks_per_step + slot, len(tasks))
        task = tasks[_epoch_order(seed, epoch, len(tasks))[place]]
        # A task can come twice in one step, at the turn of an epoch; its index then counts on.
        first = sum(assignment.task is task for assignment in plan)
        plan += [
            Assignment(
                f"{step}.{slot}.{i}", f"{step}.{slot}", task, derive_seed(seed, step, task.id, first + i)
            )
            for i in range(group_size)
        ]
    return plan


def evaluation_plan(tasks: Sequence[Task], *, seed: int) -> list[Assignment]:
    """One episode for each task, with the same seeds every time so that evaluations pair up."""
    return [
        Assignment(f"eval.{slot}", f"eval.{slot}", task, derive_seed(seed, "eval", task.id))
        for slot, task in enumerate(tasks)
    ]


def group_by_id(episodes: Iterable[Episode]) -> list[Group]:
    members: dict[str, list[Episode]] = {}
    for episode in episodes:
        members.setdefault(episode.group_id, []).append(episode)
    return [Group(group_id, tuple(group)) for group_id, group in members.items()]


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(derive_seed(seed, "epoch", epoch)).sample(range(count), count)
