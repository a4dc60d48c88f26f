"""A group of episodes for each task; and DAPO's dynamic sampling, which replaces those that tie."""

from collections.abc import Sequence

from sapwood.core.background import together
from sapwood.core.episode import Group
from sapwood.rollout.table import Slot, Table


async def groups(table: Table, *, tasks_per_step: int, group_size: int) -> list[Group]:
    return await play_each(table, table.deal(tasks_per_step), group_size)


async def refill(table: Table, *, tasks_per_step: int, group_size: int, refills: int) -> list[Group]:
    kept: list[Group] = []
    for extra in range(1 + refills):
        kept += filter(is_mixed, await play_each(table, table.deal(tasks_per_step, extra=extra), group_size))
        if len(kept) >= tasks_per_step:
            break
    return kept[:tasks_per_step]


async def play_each(table: Table, slots: Sequence[Slot], count: int) -> list[Group]:
    return await together(table.play(slot, count) for slot in slots)


def is_mixed(group: Group) -> bool:
    return len({episode.score.success for episode in group.episodes if episode.score}) > 1
