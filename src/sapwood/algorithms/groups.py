"""The default sampling plan: a group of episodes for each task."""

from sapwood.config.pieces import Needs, piece
from sapwood.core.episode import Group
from sapwood.rollout.table import Table


@piece("plan", "groups", needs=Needs(servable=True))
async def groups(table: Table, *, tasks_per_step: int, group_size: int) -> list[Group]:
    return await table.play_each(table.deal(tasks_per_step), group_size)


def has_mixed_outcomes(group: Group) -> bool:
    """Return whether the group's episodes differ in success. Shaping is ignored."""
    return len({episode.outcome for episode in group.episodes if episode.score}) > 1
