"""ETO: imitate the reference solutions, and then prefer them to the model's own failures, by DPO."""

from sapwood.algorithms import Needs, Preset, piece
from sapwood.core.background import gather
from sapwood.core.episode import Group
from sapwood.rollout.table import Slot, Table


@piece("plan", "expert", needs=Needs(gives_demonstrations=True, reference_solutions=True))
async def with_expert(table: Table, *, tasks_per_step: int, group_size: int) -> list[Group]:
    """Play a group of the model's own episodes, and add the reference solution to compare them with."""

    async def play(slot: Slot) -> Group:
        sampled = await table.play(slot, group_size)
        expert = await table.demonstrate(slot)
        return Group(slot.id, (expert, *sampled.episodes))

    return await gather(map(play, table.deal(tasks_per_step)))


ETO = Preset(
    "eto",
    plan=with_expert,
    credit="pairs",
    loss="dpo",
    aggregation="sequence_mean",
    # Each round is a stage, so that its reference model is what the round before left. The third round
    # takes the steps that remain.
    stages=[{"steps": 0.25, "algorithm": {"name": "sft"}}, {"steps": 0.25}, {"steps": 0.25}],
)
