"""Echoverse: the episodes that train the agent test the world too, and a suspect task is set aside."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sapwood.core.background import gather
from sapwood.core.episode import Group
from sapwood.core.errors import RunError
from sapwood.core.task import Task
from sapwood.rollout.table import Room, Slot, Table
from sapwood.rollout.task_order import TaskDataset, task_stream
from sapwood.worlds.checks.attribution import Attribution, Culprit
from sapwood.worlds.checks.audit import WorldAudit, audit_world
from sapwood.worlds.checks.failures import AgentAttempt, find_unclear_templates, replay_episode
from sapwood.worlds.world import World, versions_digest

log = logging.getLogger(__name__)

REMEMBERED = 1024  # tries, among which a request that misleads is looked for


@dataclass
class Echoverse:
    aside: dict[str, Culprit] = field(default_factory=dict)  # by task
    tries: dict[str, list[AgentAttempt]] = field(default_factory=dict)  # by world
    versions: str = ""  # of the worlds: after a repair, each task gets a new hearing

    def __post_init__(self) -> None:
        self._worlds: dict[str, WorldAudit] = {}

    async def __call__(self, table: Table, *, tasks_per_step: int, group_size: int) -> list[Group]:
        if not self._worlds:
            await self._examine(table.room)
        datasets = [self._sound(dataset) for dataset in table.room.datasets]
        dealt = task_stream(datasets, table.room.order(), (table.step - 1) * tasks_per_step)
        slots = [table.seat(task, env) for env, task in itertools.islice(dealt, tasks_per_step)]
        groups = await table.play_each(slots, group_size)
        for slot, group in zip(slots, groups, strict=True):
            await self._hear(slot, group)
        for dataset in table.room.datasets:
            self._doubt_requests(dataset)
        culprits = [self.aside.get(slot.task.name_in(slot.env), "agent") for slot in slots]
        failed = Counter(
            culprit
            for culprit, group in zip(culprits, groups, strict=True)
            for episode in group.episodes
            if not episode.solved
        )
        table.figures |= {f"blamed/{_key(one)}": count / failed.total() for one, count in failed.items()}
        table.figures |= {f"set_aside/{_key(one)}": n for one, n in Counter(self.aside.values()).items()}
        return [group for culprit, group in zip(culprits, groups, strict=True) if culprit == "agent"]

    async def _examine(self, room: Room) -> None:
        worlds = {dataset.env: room.harnesses[dataset.env].prompt.env for dataset in room.datasets}
        versions = versions_digest(worlds)
        if versions != self.versions:
            self.aside, self.tries, self.versions = {}, {}, versions
        for dataset in room.datasets:
            if isinstance(world := worlds[dataset.env], World):
                pool, at_once = room.pools[dataset.env], room.recipe.rollout.concurrency
                self._worlds[dataset.env] = await audit_world(
                    world, dataset.env, dataset.tasks, pool, at_once
                )
                named = {task.id: task for task in dataset.tasks}
                for fault in self._worlds[dataset.env].depth.faults:
                    tasks = [named[name] for name in fault.tasks]
                    self._set_aside(dataset.env, tasks, Attribution(fault.culprit, fault.evidence))

    async def _hear(self, slot: Slot, group: Group) -> None:
        """The whole group goes, or an agent could escape a low score by breaking a tool."""
        if audit := self._worlds.get(slot.env):
            plain = [episode for episode in group.episodes if not episode.layers]
            for outcome in await gather(replay_episode(episode, audit) for episode in plain):
                if isinstance(outcome, Attribution):
                    self._set_aside(slot.env, [slot.task], outcome)
                elif outcome:
                    self.tries[slot.env] = [*self.tries.get(slot.env, ()), outcome][-REMEMBERED:]

    def _doubt_requests(self, dataset: TaskDataset) -> None:
        if audit := self._worlds.get(dataset.env):
            for template, blame in find_unclear_templates(
                self.tries.get(dataset.env, ()), audit.world
            ).items():
                tasks = [task for task in dataset.tasks if task.data["template"] == template]
                self._set_aside(
                    dataset.env, tasks, Attribution(blame.culprit, f"In {template!r}, {blame.evidence}")
                )

    def _set_aside(self, env: str, tasks: Sequence[Task], blame: Attribution) -> None:
        names = [name for task in tasks if (name := task.name_in(env)) not in self.aside]
        self.aside |= dict.fromkeys(names, blame.culprit)
        if names:
            log.warning(
                "Tasks set aside: %d. The %s is at fault: %s.", len(names), blame.culprit, blame.evidence
            )

    def _sound(self, dataset: TaskDataset) -> TaskDataset:
        if all(task.name_in(dataset.env) in self.aside for task in dataset.tasks):
            # Those that only episodes spoke against get a new hearing, so that a run lasts until its repairs.
            faulty = {name for fault in self._worlds[dataset.env].depth.faults for name in fault.tasks}
            for task in (task for task in dataset.tasks if task.id not in faulty):
                del self.aside[task.name_in(dataset.env)]
        if not (tasks := [task for task in dataset.tasks if task.name_in(dataset.env) not in self.aside]):
            raise RunError("Every task of a world has a fault. `sapwood check` says what to mend.", "tasks")
        return replace(dataset, tasks=tasks)


def _key(culprit: Culprit) -> str:
    return culprit.replace(" ", "_")
