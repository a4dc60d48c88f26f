"""A group of episodes for each task; and DAPO's dynamic sampling, which replaces those that tie."""

from sapwood.core.episode import Group
from sapwood.rollout.table import Table


async def groups(table: Table, *, tasks_per_step: int, group_size: int) -> list[Group]:
    return await table.play_each(table.deal(tasks_per_step), group_size)


async def refill(table: Table, *, tasks_per_step: int, group_size: int, refills: int) -> list[Group]:
    kept: list[Group] = []
    for extra in range(1 + refills):
        kept += filter(is_mixed, await table.play_each(table.deal(tasks_per_step, extra=extra), group_size))
        if len(kept) >= tasks_per_step:
            break
    return kept[:tasks_per_step]


def is_mixed(group: Group) -> bool:
    return len({episode.outcome for episode in group.episodes if episode.score}) > 1
