"""What a policy scores without reading anything. A gain counts from the best of these and the start."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

from sapwood.chat.calls import as_reply
from sapwood.config.settings import Recipe
from sapwood.core.env import Move
from sapwood.core.task import Task
from sapwood.envs.live import Outage
from sapwood.envs.scripted import ScriptedEpisode, reference_of
from sapwood.harness.parts.repeats import forbidden_actions
from sapwood.runtime.lifecycle import open_run

RANDOM_TRIES = 10
CONSTANTS = 5

Choose = Callable[[Sequence[Move]], Move]


def floors(recipe: Recipe) -> dict[str, float]:
    """Random allowed actions, and the best of the references' commonest moves and answers, repeated.

    If the environment lists no actions, those commonest ones are drawn from.
    """
    with open_run(recipe) as run:
        (loaded_env,), (dataset,), rng = run.envs, run.eval_datasets(), random.Random(0)

        async def play(task: Task, choose: Choose) -> float:
            async with loaded_env.pool.open(task) as live:
                played = ScriptedEpisode(await live.reset(0))
                while not played.done and played.turns < recipe.harness.max_turns + bool(loaded_env.team):
                    allowed = await live.call("allowed_actions") or common
                    spent = _spent(played, recipe.harness.repeats)
                    fresh = [move for move in allowed if as_reply(move, None) not in spent] or allowed
                    if as_reply(move := choose(fresh), None) in spent:
                        move = fresh[0]
                    try:
                        await played.play_move(move, live, loaded_env.tasks.env)
                    except Outage as outage:
                        if not (
                            loaded_env.team and outage.failure.part == "tasks"
                        ):  # else another role's move
                            raise
                        break
                return (await live.verify()).success

        async def success(choose: Choose, tries: int = 1) -> float:
            return fmean([await play(task, choose) for task in dataset.tasks for _ in range(tries)])

        solutions = [reference_of(task, loaded_env.tasks.env) for task in dataset.tasks]
        common = _commonest([move for moves in solutions for move in moves])
        common += _commonest([moves[-1] for moves in solutions if moves])
        constants: list[Choose] = [lambda allowed: allowed[0], *(lambda _, m=move: m for move in common)]
        return {
            "random allowed actions": run.wait(success(rng.choice, RANDOM_TRIES)),
            "best constant": max(run.wait(success(choose)) for choose in constants),
        }


def _spent(played: ScriptedEpisode, rule: str) -> set[str]:
    """Of a harness's parts, only the rule on repeats helps a policy that reads nothing."""
    places = [tuple(message.text for message in played.opening), *(one.results for one in played.exchanges)]
    return forbidden_actions([as_reply(one.move, None) for one in played.exchanges], places, rule)


def _commonest(moves: Sequence[Move]) -> list[Move]:
    by_text = {repr(move): move for move in moves}
    return [by_text[text] for text, _ in Counter(map(repr, moves)).most_common(CONSTANTS)]
