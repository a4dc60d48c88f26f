"""CANOPY: each group is as large as its task needs, to hold both a success and a failure."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import Field

from sapwood.algorithms import Needs, Options, Preset, piece
from sapwood.config.base import Decay
from sapwood.core.background import gather
from sapwood.core.episode import Group
from sapwood.core.task import Task
from sapwood.rollout.table import Table
from sapwood.rollout.task_order import task_stream

FIRST_PRIOR = 0.5
PRIOR_TRIES = 2  # the weight of a prior, in episodes
POOL_DECAY = 0.8  # for each step
TASK_DECAY = 0.5  # for each visit, as the model has changed since the last


class CanopyOptions(Options):
    useful_share: Decay = Field(
        default=0.8, description="The target probability that a group holds both a success and a failure."
    )


@dataclass(frozen=True)
class SuccessCount:
    """Successes and episodes, with older ones counting for less."""

    solved: float = 0.0
    tries: float = 0.0

    def rate(self, prior: float) -> float:
        return (self.solved + PRIOR_TRIES * prior) / (self.tries + PRIOR_TRIES)

    def after(self, groups: Sequence[Group], decay: float) -> "SuccessCount":
        solved = [episode.solved for group in groups for episode in group.episodes if episode.score]
        return SuccessCount(decay * self.solved + sum(solved), decay * self.tries + len(solved))


@piece("plan", "adaptive", needs=Needs(compares_episodes=True, whole_step=True, reads_success=True))
@dataclass
class AdaptiveGroups:
    dealt: int = 0  # tasks so far. Their number varies, so it does not follow from the step
    pool: SuccessCount = SuccessCount()  # of all tasks: the prior of each, as most are met for the first time
    tasks: dict[str, SuccessCount] = field(default_factory=dict)

    async def __call__(
        self,
        table: Table,
        *,
        tasks_per_step: int,
        group_size: int,
        max_group_size: int,
        options: CanopyOptions,
    ) -> list[Group]:
        tasks, sizes = self._allocate(
            table, tasks_per_step * group_size, max_group_size, options.useful_share
        )
        slots = [table.add_slot(task, env) for env, task in tasks]
        groups = await gather(map(table.play, slots, sizes))

        self.dealt += len(groups)
        self.pool = self.pool.after(groups, POOL_DECAY)
        for slot, group in zip(slots, groups, strict=True):
            name = slot.task.name_in(slot.env)
            self.tasks[name] = self.tasks.get(name, SuccessCount()).after([group], TASK_DECAY)
        return groups

    def _allocate(
        self, table: Table, budget: int, max_size: int, useful_share: float
    ) -> tuple[list[tuple[str, Task]], list[int]]:
        """Spend a budget of episodes on the next tasks, in their order. None is skipped for being hard."""
        tasks = []
        sizes: list[int] = []
        spare_room = 0  # by which the chosen groups could still grow
        for env, task in task_stream(table.datasets, table.order_seed(), self.dealt):
            count = self.tasks.get(task.name_in(env), SuccessCount())
            size = group_size_for(count.rate(self.pool.rate(FIRST_PRIOR)), useful_share, max_size)
            if size > budget and budget <= spare_room:
                break  # this task opens the next step, and the others use up the budget
            size = min(size, budget)
            tasks.append((env, task))
            sizes.append(size)
            budget -= size
            spare_room += max_size - size
        for _ in range(budget):
            smallest = sizes.index(min(sizes))
            sizes[smallest] += 1
        return tasks, sizes


def mixed_chance(success: float, size: int) -> float:
    """Return the probability that a group holds both a success and a failure."""
    return 1 - success**size - (1 - success) ** size


def group_size_for(success: float, useful_share: float, max_size: int) -> int:
    """Return the smallest group that is mixed so often. A task that is out of reach gets the largest."""
    for size in range(2, max_size):
        if mixed_chance(success, size) >= useful_share:
            return size
    return max_size


CANOPY = Preset("canopy", plan=AdaptiveGroups, kl=1e-4)
