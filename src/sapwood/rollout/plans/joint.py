"""MAGRPO's tree: at each round, every episode so far goes on in `group_size` ways."""

import itertools
from collections.abc import Sequence

from sapwood.core.background import gather
from sapwood.core.episode import Episode, Group
from sapwood.core.errors import RunError
from sapwood.rollout.table import Slot, Table


async def joint(
    table: Table, *, tasks_per_step: int, group_size: int, max_group_size: int, credit: str
) -> list[Group]:
    async def grow(slot: Slot) -> Group:
        leaves = list((await table.play(slot, group_size, forkable=True)).episodes)
        depth = 1
        if credit == "magrpo":
            for leaf in leaves:
                _require_joint_actions(leaf, table.fork_points(leaf))
        while points := [
            (leaf, turn)
            for leaf in leaves
            if leaf.score
            for turn in table.fork_points(leaf)[depth : depth + 1]
        ]:
            if len(leaves) + len(forks := points * (group_size - 1)) > max_group_size:
                break
            leaves += await gather(table.fork(*point) for point in forks)
            depth += 1
        return Group(slot.id, tuple(leaves))

    return await gather(map(grow, table.deal(tasks_per_step)))


def _require_joint_actions(episode: Episode, starts: Sequence[int]) -> None:
    rounds = (episode.turns[start:end] for start, end in itertools.pairwise([*starts, len(episode.turns)]))
    if episode.ending == "done" and len({frozenset(turn.player for turn in turns) for turns in rounds}) > 1:
        raise RunError(
            "magrpo compares joint actions, and this team takes turns. Ask all players in every round, "
            "or set algorithm.plan=groups and algorithm.credit=dr_mas.",
            "algorithm",
        )
