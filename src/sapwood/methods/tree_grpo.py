"""Tree-GRPO: episodes branch at random turns, and a leaf is compared within its tree and within its task."""

from collections.abc import Iterator, Mapping, Sequence

from pydantic import Field

from sapwood.algorithms import Needs, Options, Preset, piece
from sapwood.algorithms.baselines import normalise, normalise_within
from sapwood.algorithms.bound_piece import BoundPiece
from sapwood.algorithms.options import Singleton
from sapwood.config.base import Count
from sapwood.config.settings import Recipe
from sapwood.core.background import gather
from sapwood.core.episode import Credited, Episode, Group
from sapwood.core.errors import InputError
from sapwood.rollout.table import Slot, Table


class TreeOptions(Options):
    trees: Count = Field(
        default=2, description="The number of whole episodes of a task from which forks start."
    )
    fork_rounds: Count = Field(
        default=1,
        description="The number of rounds of forking. With more than one, forks are forked in turn.",
    )


def _require_enough_leaves(recipe: Recipe, *, group_size: int, options: TreeOptions) -> None:
    if group_size < options.trees * (1 + options.fork_rounds):
        raise InputError(
            f"{options.trees} trees that fork in {options.fork_rounds} rounds have more than {group_size} "
            "leaves; raise algorithm.group_size, or lower algorithm.trees or algorithm.fork_rounds.",
            "algorithm",
        )


@piece(
    "plan",
    "tree",
    needs=Needs(compares_episodes=True, single_agent=True, forks=True),
    checks=[_require_enough_leaves],
)
async def grow_trees(
    table: Table, *, tasks_per_step: int, group_size: int, options: TreeOptions
) -> list[Group]:
    """Play whole episodes first. Each round then forks them at random nodes, until the group is full."""

    async def grow(slot: Slot) -> Group:
        roots = await table.play(slot, options.trees, forkable=True)
        trees = [[root] for root in roots.episodes]  # each is a list of its leaves
        for growing in _fork_schedule(group_size, options):
            forks = []
            for number in growing:
                nodes = _nodes(trees[number])
                if nodes:
                    forks.append((number, slot.rng.choice(nodes)))
            leaves = await gather(table.fork(episode, turn) for _, (episode, turn) in forks)
            for (number, _), leaf in zip(forks, leaves, strict=True):
                trees[number].append(leaf)
        return Group(slot.id, tuple(leaf for tree in trees for leaf in tree))

    return await gather(map(grow, table.deal(tasks_per_step)))


def _fork_schedule(group_size: int, options: TreeOptions) -> list[list[int]]:
    """Return, for each round, the tree of each of its forks. They are spread evenly over both."""
    rounds: list[list[int]] = [[] for _ in range(options.fork_rounds)]
    for fork in range(group_size - options.trees):
        layer, tree = divmod(fork, options.trees)
        rounds[layer % options.fork_rounds].append(tree)
    return rounds


def _nodes(leaves: Sequence[Episode]) -> list[tuple[Episode, int]]:
    """Return each state of a tree that an action followed, once."""
    nodes = []
    for leaf in leaves:
        if not leaf.score:
            continue
        first = leaf.branch.turn + 1 if leaf.branch else 0  # the state at a fork is its parent's
        nodes += [
            (leaf, turn) for turn in range(first, len(leaf.turns)) if leaf.turns[turn].purpose == "action"
        ]
    return nodes


def _require_forks(recipe: Recipe, *, pieces: Mapping[str, BoundPiece]) -> None:
    plan = pieces["plan"]
    if plan.is_declared and not plan.needs.forks:
        raise InputError(
            f"algorithm.credit={recipe.algorithm.credit} compares the branches of an episode; "
            "set algorithm.plan=tree.",
            "algorithm",
        )


@piece("credit", "tree", needs=Needs(compares_episodes=True, own_samples=True), checks=[_require_forks])
def tree_advantages(
    groups: Sequence[Group], *, divide_by_std: bool, singleton: Singleton
) -> Iterator[Credited]:
    for group in groups:
        roots = [episode.branch.root if episode.branch else episode.id for episode in group.episodes]
        within = normalise_within(roots, group.rewards, divide_by_std=divide_by_std, singleton=singleton)
        across = normalise(group.rewards, divide_by_std=divide_by_std, singleton=singleton)
        for episode, within_tree, across_trees in zip(group.episodes, within, across, strict=True):
            yield Credited(episode, within_tree + across_trees)


TREE_GRPO = Preset("tree_grpo", plan=grow_trees, credit=tree_advantages)
