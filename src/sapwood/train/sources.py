"""Where a step's episodes come from: sampled for it on-policy, or taken from rollouts that never stop."""

import asyncio
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from sapwood.algorithms.method import Method
from sapwood.rollout.runner import Runner
from sapwood.rollout.table import Table
from sapwood.rollout.task_order import TaskDataset
from sapwood.train.buffer import RolloutBatch, RolloutBuffer

if TYPE_CHECKING:
    from sapwood.runtime.local_agent import LocalAgent


class RolloutSource(Protocol):
    """Gives the training loop the episodes of each step of one stage."""

    tasks_started: int  # for a checkpoint, if that does not follow from the step

    async def collect(self, step: int, version: int) -> RolloutBatch:
        """Return a step's episodes. `version` is that of the weights which will learn from them."""

    async def close(self) -> None: ...


MakeSource = Callable[[Method, Sequence[TaskDataset], Runner], RolloutSource]
# For an outside agent's episodes. It is entered once the model has loaded, and left once that is saved.
ExternalRollouts = Callable[["LocalAgent"], AbstractContextManager[MakeSource]]


def own_rollouts(method: Method, datasets: Sequence[TaskDataset], runner: Runner) -> RolloutSource:
    make_table = functools.partial(Table, method.stage, datasets, runner, method.shaper)
    if method.is_async:
        return AsyncRollouts(method, make_table)
    return SyncRollouts(method, make_table)


@dataclass
class SyncRollouts:
    """On-policy: the plan plays all of a step's episodes with the present weights."""

    method: Method
    make_table: Callable[..., Table]
    tasks_started: int = 0

    async def collect(self, step: int, version: int) -> RolloutBatch:
        table = self.make_table(step)
        groups = await self.method.plan(table)
        return RolloutBatch(table.episodes, groups, table.metrics)

    async def close(self) -> None:
        pass


@dataclass(frozen=True)
class _RunningTask:
    table: Table
    version: int  # of the weights when it began


class AsyncRollouts:
    """Off-policy by up to `staleness` steps: the plan runs for one task at a time, many times at once.

    A step takes the tasks that have finished, and the others go on with the new weights.
    """

    def __init__(self, method: Method, make_table: Callable[..., Table]) -> None:
        self.tasks_started = 0
        self._method = method
        self._make_table = make_table
        self._settings = method.settings
        self._buffer = RolloutBuffer(self._settings.staleness)
        self._running: dict[asyncio.Task[RolloutBatch], _RunningTask] = {}
        # With as many steps ahead as the bound allows, a task of only average length would be too late.
        steps_ahead = 1 + math.ceil(self._settings.staleness / 2)
        self._max_tasks_ahead = self._settings.tasks_per_step * steps_ahead

    async def collect(self, step: int, version: int) -> RolloutBatch:
        buffer = self._buffer
        wanted = self._settings.tasks_per_step
        if not self.tasks_started:  # earlier steps were on-policy, or of another stage
            self.tasks_started = (step - 1) * wanted
        buffer.advance(version)
        self._buffer_finished()
        await self._drop_overdue()

        while True:
            while len(self._running) + len(buffer) < self._max_tasks_ahead:
                self._start_task(step, version)
            if len(buffer) >= wanted and not self._must_wait():
                break
            await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
            self._buffer_finished()

        if self._settings.overdue == "wait":
            return buffer.take(max(wanted, buffer.about_to_expire))
        return buffer.take(wanted)

    async def close(self) -> None:
        await self._cancel(list(self._running))

    def _start_task(self, step: int, version: int) -> None:
        self.tasks_started += 1
        table = self._make_table(step, self.tasks_started)

        async def play() -> RolloutBatch:
            groups = await self._method.plan(table, tasks_per_step=1)
            return RolloutBatch(table.episodes, groups)

        self._running[asyncio.create_task(play())] = _RunningTask(table, version)

    def _buffer_finished(self) -> None:
        finished = [task for task in self._running if task.done()]
        for task in finished:
            del self._running[task]
            self._buffer.put(task.result())

    def _must_wait(self) -> bool:
        """Return whether to hold the step for a task that would be too old for the next."""
        ages = [self._buffer.age(running.version) for running in self._running.values()]
        return self._settings.overdue == "wait" and self._buffer.bound in ages

    async def _drop_overdue(self) -> None:
        buffer = self._buffer
        overdue = [
            task for task, running in self._running.items() if buffer.age(running.version) > buffer.bound
        ]
        buffer.drop("overdue", sum(self._running[task].table.episodes_started for task in overdue))
        await self._cancel(overdue)

    async def _cancel(self, tasks: list[asyncio.Task[RolloutBatch]]) -> None:
        for task in tasks:
            del self._running[task]
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
