"""CANOPY: a group as large as its task needs, to hold both a success and a failure."""

from dataclasses import dataclass, field

from sapwood.core.background import gather
from sapwood.core.episode import Group
from sapwood.core.task import Task
from sapwood.rollout.table import Table

PRIOR_TRIES = 2
POOL_DECAY = 0.8  # for each step
TASK_DECAY = 0.5  # for each visit: the model has changed since the last


def mixed_chance(success: float, size: int) -> float:
    return 1 - success**size - (1 - success) ** size


def size_for(success: float, useful_share: float, most: int) -> int:
    """The smallest group that is mixed so often. A task that is out of reach gets the largest."""
    return next((size for size in range(2, most) if mixed_chance(success, size) >= useful_share), most)


@dataclass(frozen=True)
class Tally:
    solved: float = 0.0
    tries: float = 0.0

    def rate(self, prior: float) -> float:
        return (self.solved + PRIOR_TRIES * prior) / (self.tries + PRIOR_TRIES)

    def after(self, groups: list[Group], decay: float) -> "Tally":
        solved = [episode.solved for group in groups for episode in group.episodes if episode.score]
        return Tally(decay * self.solved + sum(solved), decay * self.tries + len(solved))


@dataclass
class Adaptive:
    dealt: int = 0
    pool: Tally = Tally()  # the prior of every task, as most are met for the first time
    tasks: dict[str, Tally] = field(default_factory=dict)

    async def __call__(
        self, table: Table, *, tasks_per_step: int, group_size: int, useful_share: float, max_group_size: int
    ) -> list[Group]:
        left = tasks_per_step * group_size
        chosen = list[tuple[str, Task]]()
        sizes = list[int]()
        for env, task in table.upcoming(self.dealt):
            success = self.tasks.get(task.name_in(env), Tally()).rate(self.pool.rate(0.5))
            size = size_for(success, useful_share, max_group_size)
            # One that does not fit opens the next step, if the others have room for what is left.
            if size > left and left <= max_group_size * len(sizes) - sum(sizes):
                break
            chosen.append((env, task))
            sizes.append(min(size, left))
            left -= sizes[-1]
        for _ in range(min(left, max_group_size * len(sizes) - sum(sizes))):
            sizes[sizes.index(min(sizes))] += 1
        slots = [table.seat(task, env) for env, task in chosen]
        groups = await gather(map(table.play, slots, sizes))
        self.dealt, self.pool = self.dealt + len(groups), self.pool.after(groups, POOL_DECAY)
        for slot, group in zip(slots, groups, strict=True):
            name = slot.task.name_in(slot.env)
            self.tasks[name] = self.tasks.get(name, Tally()).after([group], TASK_DECAY)
        return groups
