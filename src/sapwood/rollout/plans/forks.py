"""Plans that take an episode up again part-way: Tree-GRPO's, and segment DPO's."""

from sapwood.core.background import gather
from sapwood.core.episode import Episode, Group
from sapwood.rollout.shaping import PROCESS_CHANNEL
from sapwood.rollout.table import Slot, Table


async def tree(
    table: Table, *, tasks_per_step: int, group_size: int, trees: int, fork_rounds: int
) -> list[Group]:
    """Chains first. Then each round forks them at random nodes, until the group has its leaves."""

    async def grow(slot: Slot) -> Group:
        forest = [[chain] for chain in (await table.play(slot, trees, forkable=True)).episodes]
        for now in range(fork_rounds):
            growing = [
                forest[n % trees] for n in range(group_size - trees) if n // trees % fork_rounds == now
            ]
            chosen = [(leaves, slot.rng.choice(nodes)) for leaves in growing if (nodes := _nodes(leaves))]
            grown = await gather(table.fork(*node) for _, node in chosen)
            for (leaves, _), leaf in zip(chosen, grown, strict=True):
                leaves.append(leaf)
        return Group(slot.id, tuple(leaf for leaves in forest for leaf in leaves))

    return await gather(map(grow, table.deal(tasks_per_step)))


async def retry(table: Table, *, tasks_per_step: int, group_size: int) -> list[Group]:
    """Half of a group starts afresh. The other half tries its failures again, from where they went wrong."""

    async def mend(slot: Slot) -> Group:
        firsts = (await table.play(slot, group_size - group_size // 2, forkable=True)).episodes
        failed = [episode for episode in firsts if episode.score and episode.actions and not episode.solved]
        again = [failed[number % len(failed)] for number in range(group_size // 2)] if failed else []
        points = [(e, slot.rng.choice(first_bad_turns(e))) for e in again]
        return Group(slot.id, (*firsts, *await gather(table.fork(*point) for point in points)))

    return await gather(map(mend, table.deal(tasks_per_step)))


def first_bad_turns(episode: Episode) -> list[int]:
    """The first that the environment or a process reward found fault with; if none, it could be any."""
    turns = [(at, turn) for at, turn in enumerate(episode.turns) if turn.purpose == "action"]
    bad = [at for at, turn in turns if turn.status != "ok" or turn.shaping.get(PROCESS_CHANNEL, 0) < 0]
    return bad[:1] or [at for at, _ in turns]


def _nodes(leaves: list[Episode]) -> list[tuple[Episode, int]]:
    """Each state of the tree that an action followed, once. A fork's first is its parent's."""
    return [
        (leaf, turn)
        for leaf in leaves
        if leaf.score
        for turn in range(leaf.branch.turn + 1 if leaf.branch else 0, len(leaf.turns))
        if leaf.turns[turn].purpose == "action"
    ]
