"""Episodes by another hand: reference solutions, or the conversations of a file."""

from collections.abc import Sequence

from sapwood.core.background import gather
from sapwood.core.episode import Group, Score
from sapwood.core.task import Task
from sapwood.envs.files.conversations import ConversationExample
from sapwood.rollout.dictation import as_turns
from sapwood.rollout.table import Slot, Table
from sapwood.rollout.task_order import shuffled_index


async def demonstrations(
    table: Table,
    *,
    tasks_per_step: int,
    group_size: int,
    demonstrations: Sequence[ConversationExample] | None,
) -> list[Group]:
    count = tasks_per_step * group_size
    if demonstrations is None:
        return [Group(e.group_id, (e,)) for e in await gather(map(table.demonstrate, table.deal(count)))]
    count = min(count, len(demonstrations))
    places = range((table.step - 1) * count, table.step * count)
    dealt = [shuffled_index(table.room.order(), place, len(demonstrations)) for place in places]
    return [_from_file(table, index, demonstrations[index]) for index in dealt]


async def expert(table: Table, *, tasks_per_step: int, group_size: int) -> list[Group]:
    """ETO's: the model's own episodes, with the reference solution to hold them against."""

    async def beside_the_expert(slot: Slot) -> Group:
        played = await table.play(slot, group_size)
        return Group(slot.id, (await table.demonstrate(slot), *played.episodes))

    return await gather(map(beside_the_expert, table.deal(tasks_per_step)))


def _from_file(table: Table, index: int, example: ConversationExample) -> Group:
    """The file is taken at its word: what it holds or prefers is a success, and what it rejects is none."""
    labels = [dataset.env for dataset in table.room.datasets]
    task = Task(example.place, {"index": index})
    slot = table.seat(task, example.env if example.env in labels else labels[0])
    harness = table.room.harnesses[slot.env]
    versions = [(example.chosen, 1.0), *[(example.rejected, 0.0)] * bool(example.rejected)]
    episodes = (
        table.record(slot, "demonstration", as_turns(said, example.tools, harness), Score(success))
        for said, success in versions
    )
    return Group(slot.id, tuple(episodes))
