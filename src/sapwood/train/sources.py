"""Where a step's episodes come from: played for it alone, or taken from play that never stops."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from sapwood.rollout.table import Room, Table
from sapwood.train.algorithm import Algorithm
from sapwood.train.buffer import RolloutBatch, RolloutBuffer

if TYPE_CHECKING:
    from sapwood.runtime.local_agent import LocalAgent


class RolloutSource(Protocol):
    dealt: int  # tasks so far, if that does not follow from the step

    async def take(self, step: int, version: int) -> RolloutBatch:
        """`version` is that of the weights that now sample, and that will learn from it."""

    async def close(self) -> None: ...


MakeSource = Callable[[Algorithm, Room], RolloutSource]
# Episodes that are played elsewhere. It is entered once the model has loaded, and left once that is saved.
Outside = Callable[["LocalAgent"], AbstractContextManager[MakeSource]]


def own_play(algorithm: Algorithm, room: Room) -> RolloutSource:
    return (AsyncRollouts if algorithm.streams else SyncRollouts)(algorithm, room)


@dataclass
class SyncRollouts:
    algorithm: Algorithm
    room: Room
    dealt: int = 0

    async def take(self, step: int, version: int) -> RolloutBatch:
        groups = await self.algorithm.plan(table := Table(self.room, step))
        return RolloutBatch(table.episodes, groups, table.figures)

    async def close(self) -> None:
        pass


@dataclass(frozen=True)
class _Hand:
    table: Table
    version: int  # when it began


class AsyncRollouts:
    """Calls the plan for one task at a time, with many calls at once. A step takes those that have ended."""

    def __init__(self, algorithm: Algorithm, room: Room) -> None:
        self._algorithm, self._room, self._settings = algorithm, room, algorithm.settings
        self._backlog = RolloutBuffer(self._settings.staleness)
        self._playing: dict[asyncio.Task[RolloutBatch], _Hand] = {}
        self.dealt = 0
        # With as many steps ahead as the bound allows, a task of only average length would be too late.
        self._ahead = self._settings.tasks_per_step * (1 + -(-self._settings.staleness // 2))

    async def take(self, step: int, version: int) -> RolloutBatch:
        backlog, wanted = self._backlog, self._settings.tasks_per_step
        self.dealt = self.dealt or (step - 1) * wanted
        backlog.advance(version)
        self._collect()
        await self._give_up_overdue()
        while True:
            while len(self._playing) + len(backlog) < self._ahead:
                self._deal(step, version)
            if len(backlog) >= wanted and not self._must_wait():
                return backlog.take(max(wanted, backlog.last_chances * (self._settings.overdue == "wait")))
            await asyncio.wait(self._playing, return_when=asyncio.FIRST_COMPLETED)
            self._collect()

    async def close(self) -> None:
        await self._cancel(list(self._playing))

    def _deal(self, step: int, version: int) -> None:
        async def play() -> RolloutBatch:
            groups = await self._algorithm.plan(table, tasks_per_step=1)
            return RolloutBatch(table.episodes, groups)

        self.dealt += 1
        table = Table(self._room, step, self.dealt)
        self._playing[asyncio.create_task(play())] = _Hand(table, version)

    def _collect(self) -> None:
        for task in [task for task in self._playing if task.done()]:
            del self._playing[task]
            self._backlog.put(task.result())

    def _must_wait(self) -> bool:
        """For tasks that this step is the last chance of."""
        ages = (self._backlog.age(hand.version) for hand in self._playing.values())
        return self._settings.overdue == "wait" and self._backlog.bound in ages

    async def _give_up_overdue(self) -> None:
        backlog = self._backlog
        overdue = [task for task, hand in self._playing.items() if backlog.age(hand.version) > backlog.bound]
        backlog.drop("overdue", sum(self._playing[task].table.begun for task in overdue))
        await self._cancel(overdue)

    async def _cancel(self, tasks: list[asyncio.Task[RolloutBatch]]) -> None:
        for task in tasks:
            del self._playing[task]
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
