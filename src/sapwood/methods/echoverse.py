"""Echoverse: the episodes that train the agent also test the world, and a suspect task is set aside."""

import itertools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from sapwood.algorithms import Needs, piece
from sapwood.config.settings import Recipe
from sapwood.core.background import gather
from sapwood.core.env import Env
from sapwood.core.episode import Group
from sapwood.core.errors import InputError, RunError
from sapwood.core.metrics import Metrics
from sapwood.core.task import Task
from sapwood.rollout.table import Slot, Table
from sapwood.rollout.task_order import TaskDataset, task_stream
from sapwood.worlds.checks.attribution import Attribution, Culprit
from sapwood.worlds.checks.audit import WorldAudit, audit_world
from sapwood.worlds.checks.failures import AgentAttempt, find_unclear_templates, replay_episode
from sapwood.worlds.world import World, versions_digest

log = logging.getLogger(__name__)

REMEMBERED_ATTEMPTS = 1024  # for each world, among which a misleading request is looked for


def _require_a_world(recipe: Recipe, *, envs: Mapping[str, Env]) -> None:
    if not any(isinstance(env, World) for env in envs.values()):
        raise InputError(
            f"The plan {recipe.algorithm.plan} tests a world. Name one, or set algorithm.plan=groups.",
            "algorithm",
        )


@piece("plan", "echoverse", needs=Needs(whole_step=True, single_agent=True), checks=[_require_a_world])
@dataclass
class Echoverse:
    aside: dict[str, Culprit] = field(default_factory=dict)  # the tasks that are set aside
    tries: dict[str, list[AgentAttempt]] = field(default_factory=dict)  # by world
    versions: str = ""  # a digest of the worlds, which a repair changes

    def __post_init__(self) -> None:
        self._audits: dict[str, WorldAudit] = {}  # made again after a resume

    async def __call__(self, table: Table, *, tasks_per_step: int, group_size: int) -> list[Group]:
        if not self._audits:
            await self._audit_worlds(table)
        datasets = [self._sound_tasks(dataset) for dataset in table.datasets]
        tasks = task_stream(datasets, table.order_seed(), (table.step - 1) * tasks_per_step)
        slots = [table.add_slot(task, env) for env, task in itertools.islice(tasks, tasks_per_step)]
        groups = await table.play_each(slots, group_size)

        for slot, group in zip(slots, groups, strict=True):
            await self._replay(slot, group)
        for dataset in table.datasets:
            self._set_aside_unclear_requests(dataset)

        # A suspect task loses its whole group, or an agent could escape a low score by breaking a tool.
        culprits = [self.aside.get(slot.task.name_in(slot.env), "agent") for slot in slots]
        table.metrics |= self._metrics(groups, culprits)
        return [group for group, culprit in zip(groups, culprits, strict=True) if culprit == "agent"]

    async def _audit_worlds(self, table: Table) -> None:
        """Check each world without an agent, and set aside the tasks that fail."""
        envs = {dataset.env: table.env(dataset.env) for dataset in table.datasets}
        versions = versions_digest(envs)
        if versions != self.versions:  # after a repair, every task is judged anew
            self.aside = {}
            self.tries = {}
            self.versions = versions
        for dataset in table.datasets:
            world = envs[dataset.env]
            if not isinstance(world, World):
                continue
            concurrency = table.recipe.rollout.concurrency
            audit = await audit_world(world, dataset.env, dataset.tasks, table.pool(dataset.env), concurrency)
            self._audits[dataset.env] = audit
            by_id = {task.id: task for task in dataset.tasks}
            for fault in audit.depth.faults:
                tasks = [by_id[task_id] for task_id in fault.tasks]
                self._set_aside(dataset.env, tasks, Attribution(fault.culprit, fault.evidence))

    async def _replay(self, slot: Slot, group: Group) -> None:
        """Replay a group's episodes to find out whether the world or the agent is at fault."""
        audit = self._audits.get(slot.env)
        if audit is None:
            return
        without_layers = [episode for episode in group.episodes if not episode.layers]
        for outcome in await gather(replay_episode(episode, audit) for episode in without_layers):
            if isinstance(outcome, Attribution):
                self._set_aside(slot.env, [slot.task], outcome)
            elif outcome:
                attempts = [*self.tries.get(slot.env, ()), outcome]
                self.tries[slot.env] = attempts[-REMEMBERED_ATTEMPTS:]

    def _set_aside_unclear_requests(self, dataset: TaskDataset) -> None:
        audit = self._audits.get(dataset.env)
        if audit is None:
            return
        unclear = find_unclear_templates(self.tries.get(dataset.env, ()), audit.world)
        for template, attribution in unclear.items():
            tasks = [task for task in dataset.tasks if task.data["template"] == template]
            evidence = f"In {template!r}, {attribution.evidence}"
            self._set_aside(dataset.env, tasks, Attribution(attribution.culprit, evidence))

    def _set_aside(self, env: str, tasks: Sequence[Task], attribution: Attribution) -> None:
        names = [task.name_in(env) for task in tasks]
        new_names = [name for name in names if name not in self.aside]
        if not new_names:
            return
        self.aside |= dict.fromkeys(new_names, attribution.culprit)
        log.warning(
            "Tasks set aside: %d. The %s is at fault: %s.",
            len(new_names),
            attribution.culprit,
            attribution.evidence,
        )

    def _sound_tasks(self, dataset: TaskDataset) -> TaskDataset:
        if all(task.name_in(dataset.env) in self.aside for task in dataset.tasks):
            # Tasks that passed the audit get another chance, so that the run lasts until its repairs.
            faults = self._audits[dataset.env].depth.faults
            failed_audit = {task_id for fault in faults for task_id in fault.tasks}
            for task in dataset.tasks:
                if task.id not in failed_audit:
                    del self.aside[task.name_in(dataset.env)]
        tasks = [task for task in dataset.tasks if task.name_in(dataset.env) not in self.aside]
        if not tasks:
            raise RunError("Every task of a world has a fault. `sapwood check` says what to fix.", "tasks")
        return replace(dataset, tasks=tasks)

    def _metrics(self, groups: Sequence[Group], culprits: Sequence[Culprit]) -> Metrics:
        failures = Counter(
            culprit
            for group, culprit in zip(groups, culprits, strict=True)
            for episode in group.episodes
            if not episode.solved
        )
        metrics: Metrics = {}
        for culprit, count in failures.items():
            metrics[f"blamed/{_metric_name(culprit)}"] = count / failures.total()
        for culprit, count in Counter(self.aside.values()).items():
            metrics[f"set_aside/{_metric_name(culprit)}"] = count
        return metrics


def _metric_name(culprit: Culprit) -> str:
    return culprit.replace(" ", "_")
