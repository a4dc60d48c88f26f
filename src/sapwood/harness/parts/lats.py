"""Language Agent Tree Search, over snapshots of the environment or replays of it."""

import math
from dataclasses import dataclass, replace

from sapwood.harness.attempt import Attempt
from sapwood.harness.history import ForkPoint
from sapwood.harness.parts.search import Searcher


@dataclass(eq=False)
class Node:
    place: ForkPoint
    value: float = 0.0  # the model's rating, until it has been visited
    visits: int = 0
    children: "list[Node] | None" = None  # those that the attempt can go on from; None before its expansion

    @property
    def is_exhausted(self) -> bool:
        return self.children is not None and all(child.is_exhausted for child in self.children)

    def bound(self, parent: "Node") -> float:
        return self.value + (math.sqrt(2 * math.log(parent.visits) / self.visits) if self.visits else 0.0)

    def learn(self, reward: float) -> None:
        self.visits += 1
        self.value += (reward - self.value) / self.visits


async def lats(searcher: Searcher) -> None:
    harness = searcher.harness
    async with searcher.open_env() as env:
        root = Node(await (await Attempt.begin(harness, env, searcher.trace)).place())
    for number in range(harness.settings.attempts):
        if number:
            await searcher.reflect(searcher.outcomes[-1])
            if searcher.is_over:
                return
        path, known = descent(root), len(searcher.outcomes)
        path[-1].children = children = await _expanded(path[-1], searcher)
        if children and not searcher.is_over:
            path.append(max(children, key=lambda child: child.value))
            await _play_out(path[-1], searcher, searcher.exploring if number else searcher.trace.temperature)
        if searcher.is_over or (root.is_exhausted and harness.settings.allowed_actions):
            return
        belief = max(outcome.belief for outcome in searcher.outcomes[known:])
        for node in path:
            node.learn(2 * belief - 1)
        if root.is_exhausted:  # free draws may all have been alike, and others are still to be had
            root = Node(root.place)


def descent(root: Node) -> list[Node]:
    """To a node that has not been expanded."""
    path = [root]
    while children := path[-1].children:
        path.append(max((c for c in children if not c.is_exhausted), key=lambda c: c.bound(path[-1])))
    return path


async def _expanded(node: Node, searcher: Searcher) -> list[Node]:
    """Each different action once. One that ends the attempt is an outcome, and no child."""
    children, lines = list[Node](), list[str]()
    for number in range(searcher.harness.settings.branches):
        async with searcher.open_env() as env:
            attempt = await Attempt.resume(searcher.harness, env, searcher.trace, _mindful(node, searcher))
            ending = await attempt.act(searcher.exploring if number else searcher.trace.temperature, lines)
            line = "".join(move.line for move in attempt.course.moves[len(node.place.course.moves) :])
            if line in lines:
                continue
            lines.append(line)
            if ending:
                await searcher.finish(attempt, env, ending)
            else:
                children.append(Node(await attempt.place(), await searcher.rate(attempt.course)))
        if searcher.is_over:
            break
    return children


async def _play_out(node: Node, searcher: Searcher, temperature: float) -> None:
    async with searcher.open_env() as env:
        attempt = await Attempt.resume(searcher.harness, env, searcher.trace, _mindful(node, searcher))
        await searcher.finish(attempt, env, await attempt.play_out(temperature))


def _mindful(node: Node, searcher: Searcher) -> ForkPoint:
    """Its place, with the reflections since."""
    return replace(node.place, course=replace(node.place.course, reflections=searcher.reflections))
