"""An environment's tasks: its own, or those of the recipe's files."""

import contextlib
import functools
import inspect
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from sapwood.core.digest import digest
from sapwood.core.env import Env
from sapwood.core.errors import InputError, refuse_near_misses, suggest
from sapwood.core.task import Split, Task, comparable_data
from sapwood.core.user_code import user_error
from sapwood.envs.catalog import EnvSource, reads_own_tasks
from sapwood.envs.datasets.splits import resplit, split_tasks
from sapwood.envs.files import FileReport, read_alike
from sapwood.envs.teams import Team, check_team


@dataclass(frozen=True)
class TaskSet:
    """The tasks, and an instance to ask about them that never plays an episode."""

    source: EnvSource
    env: Env
    tasks: Sequence[Task]
    file_report: FileReport | None = None  # of `env.tasks`, if that is a task file
    listed: Sequence[Task] = ()  # as `env.tasks()` gave them

    @property
    def name(self) -> str:
        """The environment's, as the recipe has it."""
        return self.source.settings.name

    def split(self, name: str) -> list[Task]:
        return [task for task in self.tasks if name in (task.split, "all")]

    def examples(self) -> list[Task]:
        return _listed(self.env.examples, f"{self.name}.examples()")

    def has_references(self) -> bool:
        try:
            return any(self.env.reference(task) for task in self.split("train"))
        except Exception as error:
            raise user_error(f"{self.name}.reference() failed", error, "tasks") from error

    @functools.cached_property
    def digest(self) -> str:
        return digest([(task.id, task.split, comparable_data(task)) for task in self.tasks])

    def without_eval_tasks_of(self, other: "TaskSet", evaluated: str) -> "TaskSet":
        """Without the tasks that hold the same data as one that `other` is scored on."""
        scored = ("validation" if other.split("validation") else "dev", "test", evaluated)
        theirs = {digest(comparable_data(task)) for task in other.tasks if task.split in scored}
        return replace(
            self, tasks=[task for task in self.tasks if digest(comparable_data(task)) not in theirs]
        )

    async def close(self) -> None:
        with contextlib.suppress(Exception):  # its `close` may count on a `reset`, which it never had
            if inspect.isawaitable(closing := self.env.close()):
                await closing

    def refuse_unpicklable(self) -> None:
        try:
            pickle.dumps(self.tasks)
        except Exception as error:
            raise InputError(
                f"The tasks cannot be sent to another process: {error}. Keep their data to plain values.",
                "tasks",
            ) from None

    def refuse_overlap(self) -> None:
        held_out = {digest(comparable_data(task)): task for task in self.tasks if task.split != "train"}
        for task in self.tasks:
            if (twin := held_out.get(digest(comparable_data(task)), task)).split != task.split:
                raise InputError(
                    f"Tasks {task.id} ({task.split}) and {twin.id} ({twin.split}) hold the same data. "
                    "Keep each task in one split; `sapwood check` lists them all.",
                    "tasks",
                )


def load_tasks(source: EnvSource, version: int = 2) -> TaskSet:
    """`version` is the recipe's `tasks_version`."""
    settings = source.settings
    try:
        env = source()
    except Exception as error:
        raise user_error(f"{settings.name} could not be made", error, "state") from error
    if isinstance(env, Team):
        check_team(env, settings.name)
    refuse_near_misses("env.columns", settings.columns, [column.name for column in env.columns])
    for rewards in source.rewards:
        refuse_near_misses("env.channels", settings.channels, rewards.names)
    file_report = None
    listed: list[Task] = []
    task_file = None if reads_own_tasks(source.kind) else settings.tasks
    files = [file for file in (task_file, settings.test_tasks) if file]
    read = read_alike(files, env.columns, settings.columns, version) if files else []
    if task_file:
        tasks, file_report = read[0]
    else:
        tasks = listed = _own_tasks(env, settings.name)
    if tasks and (settings.tasks or all(task.split == "train" for task in tasks)):
        tasks = split_tasks(tasks, env.columns, with_test=not settings.test_tasks, version=version)
    if settings.test_tasks:
        held_out, _ = read[-1]
        tasks = [task for task in tasks if task.split != "test"]
        tasks += [Task(f"test/{task.id}", task.data, "test") for task in held_out]
    if settings.splits:
        tasks = resplit(tasks, Path(settings.splits))
    if not tasks:
        raise InputError(
            f"{settings.name} has no tasks. Give a file in env.tasks, or define tasks().", "tasks"
        )
    return TaskSet(source, env, tasks, file_report, listed)


def _listed(method: Callable[[], Iterable[Task]], name: str) -> list[Task]:
    try:
        tasks = list(method())
    except Exception as error:
        raise user_error(f"{name} failed", error, "tasks") from error
    for task in tasks:
        if not (isinstance(task, Task) and isinstance(task.id, str) and isinstance(task.data, Mapping)):
            raise InputError(f"{name} gave {task!r:.80}. Give sapwood.Task(id: str, data: dict).", "tasks")
    return tasks


def _own_tasks(env: Env, name: str) -> list[Task]:
    tasks, ids = _listed(env.tasks, f"{name}.tasks()"), set[str]()
    for task in tasks:
        if task.split not in get_args(Split):
            raise InputError(
                f"Task {task.id} has split {task.split}. {suggest(task.split, get_args(Split))}", "tasks"
            )
        if task.id in ids:
            raise InputError(f"Two tasks have the id {task.id}. Give each its own.", "tasks")
        ids.add(task.id)
    return tasks
