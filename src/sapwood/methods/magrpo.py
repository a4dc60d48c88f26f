"""MAGRPO: a joint action's return, against the other joint actions that were tried in the same state."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from statistics import fmean

from sapwood.algorithms import Needs, piece
from sapwood.config.pieces import declaration_of
from sapwood.config.registry import find_piece
from sapwood.config.settings import Recipe
from sapwood.core.background import gather
from sapwood.core.episode import Credited, Episode, Group
from sapwood.core.errors import InputError, RunError
from sapwood.rollout.table import Slot, Table

Node = tuple[str, int]  # a turn: the id of the episode that played it first, and its index there


@piece("plan", "joint", needs=Needs(compares_episodes=True, forks=True))
async def joint_tree(
    table: Table, *, tasks_per_step: int, group_size: int, max_group_size: int, credit: str
) -> list[Group]:
    """At each round, every episode so far goes on in `group_size` ways, while the tree has room."""
    declaration = declaration_of(find_piece("credit", credit))
    compares_joint_actions = declaration is not None and declaration.name == "magrpo"

    async def grow(slot: Slot) -> Group:
        leaves = list((await table.play(slot, group_size, forkable=True)).episodes)
        if compares_joint_actions:
            for leaf in leaves:
                _require_joint_actions(leaf, table.fork_points(leaf))
        for depth in itertools.count(1):
            forks = _points_at(depth, leaves, table) * (group_size - 1)
            if not forks or len(leaves) + len(forks) > max_group_size:
                break
            leaves += await gather(table.fork(episode, turn) for episode, turn in forks)
        return Group(slot.id, tuple(leaves))

    return await gather(map(grow, table.deal(tasks_per_step)))


def _points_at(depth: int, leaves: Sequence[Episode], table: Table) -> list[tuple[Episode, int]]:
    """Return where each scored episode begins the round `depth`, if it lasts so long."""
    points = []
    for leaf in leaves:
        round_starts = table.fork_points(leaf) if leaf.score else []
        if depth < len(round_starts):
            points.append((leaf, round_starts[depth]))
    return points


def _require_joint_actions(episode: Episode, round_starts: Sequence[int]) -> None:
    bounds = itertools.pairwise([*round_starts, len(episode.turns)])
    players_by_round = {frozenset(turn.player for turn in episode.turns[start:end]) for start, end in bounds}
    if episode.ending == "done" and len(players_by_round) > 1:
        raise RunError(
            "magrpo compares joint actions, and this team takes turns. Ask all players in every round, "
            "or set algorithm.plan=groups and algorithm.credit=dr_mas.",
            "algorithm",
        )


def _require_groups_by_role(recipe: Recipe) -> None:
    if not recipe.algorithm.per_role:
        raise InputError(
            "magrpo follows each player down the tree; set algorithm.per_role=true.", "algorithm"
        )


@piece(
    "credit",
    "magrpo",
    needs=Needs(compares_episodes=True, own_samples=True),
    checks=[_require_groups_by_role],
)
def magrpo(groups: Sequence[Group], *, gamma: float) -> Iterator[Credited]:
    """Players who act in every round, for one reward, get the same advantages."""
    for group in groups:
        tree = _TurnTree(group.episodes)
        advantages = tree.advantages(gamma)
        for episode in group.episodes:
            if episode.id not in tree.paths:
                continue
            # An inherited turn is trained once, in the episode that played it.
            own = [advantages[node] if node[0] == episode.id else 0.0 for node in tree.paths[episode.id]]
            yield Credited.by_turn(episode, own)


class _TurnTree:
    """The turns of a group's episodes, in which those that a fork inherits appear once."""

    def __init__(self, episodes: Sequence[Episode]) -> None:
        self.paths: dict[str, list[Node]] = {}
        self._rewards: dict[Node, float] = {}
        self._children: dict[Node | None, list[Node]] = {}  # None is the root
        for episode in episodes:  # a parent comes before its forks
            self._add(episode)

    def advantages(self, gamma: float) -> dict[Node | None, float]:
        @functools.cache
        def value(node: Node) -> float:
            children = self._children.get(node)
            future = fmean(map(value, children)) if children else 0.0
            return self._rewards[node] + gamma * future

        advantages: dict[Node | None, float] = {None: 0.0}
        for parent, siblings in self._children.items():
            mean = fmean(map(value, siblings))
            for node in siblings:
                # Past the last fork there is nothing to compare, so a turn keeps the advantage before it.
                advantages[node] = value(node) - mean if len(siblings) > 1 else advantages[parent]
        return advantages

    def _add(self, episode: Episode) -> None:
        path: list[Node] = []
        if episode.branch:
            path = self.paths.get(episode.branch.parent, [])[: episode.branch.turn]
            if len(path) < episode.branch.turn:
                return  # its parent has no score, so its siblings are not known
        rewards = episode.turn_rewards
        for turn in range(len(path), len(rewards)):
            node = (episode.id, turn)
            parent = path[-1] if path else None
            self._children.setdefault(parent, []).append(node)
            self._rewards[node] = rewards[turn]
            path.append(node)
        self.paths[episode.id] = path
