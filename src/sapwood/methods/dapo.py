"""DAPO: GRPO with dynamic sampling, a higher upper clip, and a penalty for overlong replies."""

from sapwood.algorithms import Needs, Preset, piece
from sapwood.algorithms.groups import has_mixed_outcomes
from sapwood.core.episode import Group
from sapwood.rollout.table import Table


@piece("plan", "refill", needs=Needs(compares_episodes=True))
async def refill(table: Table, *, tasks_per_step: int, group_size: int, refills: int) -> list[Group]:
    """Dynamic sampling: drop the groups that tie, and play further tasks in their place."""
    kept: list[Group] = []
    for extra in range(1 + refills):
        groups = await table.play_each(table.deal(tasks_per_step, extra=extra), group_size)
        kept += filter(has_mixed_outcomes, groups)
        if len(kept) >= tasks_per_step:
            break
    return kept[:tasks_per_step]


# `overlong` is a key of the loop, and its penalty is in rollout/shaping.py.
DAPO = Preset("dapo", plan=refill, clip_high=0.28, dual_clip=3.0, overlong=0.2, minibatches=2)
