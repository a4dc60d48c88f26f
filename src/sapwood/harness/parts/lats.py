"""Language Agent Tree Search, over snapshots of the environment or replays of it."""

import math
from dataclasses import dataclass, replace

from sapwood.envs.live import EpisodeEnv
from sapwood.harness.attempt import Attempt
from sapwood.harness.history import ForkPoint
from sapwood.harness.parts.search import Searcher


@dataclass(eq=False)
class SearchNode:
    """A state of the search tree, from which an attempt can go on."""

    point: ForkPoint
    value: float = 0.0  # the model's rating until the first visit, and then the mean reward
    visits: int = 0
    children: "list[SearchNode] | None" = None  # None until the node is expanded

    @property
    def is_exhausted(self) -> bool:
        """Whether nothing below it is left to expand."""
        return self.children is not None and all(child.is_exhausted for child in self.children)

    def upper_bound(self, parent: "SearchNode") -> float:
        """The UCT score, or the rating alone for a node that has not been visited."""
        if not self.visits:
            return self.value
        return self.value + math.sqrt(2 * math.log(parent.visits) / self.visits)

    def update(self, reward: float) -> None:
        self.visits += 1
        self.value += (reward - self.value) / self.visits


async def lats(searcher: Searcher) -> None:
    """Select, expand, simulate and backpropagate, with a reflection on each failure."""
    settings = searcher.harness.settings
    async with searcher.open_env() as env:
        attempt = await Attempt.begin(searcher.harness, env, searcher.trace)
        root = SearchNode(await attempt.fork_point())
    for iteration in range(settings.attempts):
        if iteration > 0:
            await searcher.reflect()
            if searcher.is_over:
                return
        earlier_results = len(searcher.results)

        path = select_path(root)
        leaf = path[-1]
        leaf.children = await _expand(leaf, searcher)
        if leaf.children and not searcher.is_over:
            best_child = max(leaf.children, key=lambda child: child.value)
            path.append(best_child)
            await _simulate(best_child, searcher, searcher.temperature(iteration))
        if searcher.is_over or (root.is_exhausted and settings.allowed_actions):
            return

        # The expansion may have ended attempts too, and the best of this iteration is backed up.
        feedback = max(result.feedback for result in searcher.results[earlier_results:])
        reward = 2 * feedback - 1  # from -1 for a failure to 1
        for node in path:
            node.update(reward)
        # Without a list of actions, the draws may all have been alike while others are still to be had.
        if root.is_exhausted:
            root = SearchNode(root.point)


def select_path(root: SearchNode) -> list[SearchNode]:
    """Follow the highest upper bounds, down to a node that has not been expanded."""
    path = [root]
    while children := path[-1].children:
        candidates = [child for child in children if not child.is_exhausted]
        path.append(max(candidates, key=lambda child: child.upper_bound(path[-1])))
    return path


async def _expand(node: SearchNode, searcher: Searcher) -> list[SearchNode]:
    """Sample actions, and rate each different one. One that ends the attempt is a result, and no child."""
    children: list[SearchNode] = []
    tried: list[str] = []
    for number in range(searcher.harness.settings.branches):
        async with searcher.open_env() as env:
            attempt = await _resume(node, searcher, env)
            observation = await attempt.observe(avoid=tried)
            turn = await attempt.sample(observation, searcher.temperature(number))
            ending = await attempt.step(turn, attempt.parse(turn)) if turn else "context_limit"

            # There is no new transition if the context was full or a guard stopped the action.
            new_transitions = attempt.history.transitions[len(node.point.history.transitions) :]
            line = new_transitions[0].line if new_transitions else ""
            if line in tried:
                continue
            tried.append(line)
            if ending:
                await searcher.finish(attempt, env, ending)
            else:
                point = await attempt.fork_point()
                children.append(SearchNode(point, value=await searcher.rate(attempt.history)))
        if searcher.is_over:
            break
    return children


async def _simulate(node: SearchNode, searcher: Searcher, temperature: float) -> None:
    """Play from the node to the end."""
    async with searcher.open_env() as env:
        attempt = await _resume(node, searcher, env)
        ending = await attempt.run(temperature)
        await searcher.finish(attempt, env, ending)


async def _resume(node: SearchNode, searcher: Searcher, env: EpisodeEnv) -> Attempt:
    """An attempt at the node, which reads the reflections that were made since."""
    history = replace(node.point.history, reflections=searcher.reflections)
    return await Attempt.resume(searcher.harness, env, searcher.trace, replace(node.point, history=history))
