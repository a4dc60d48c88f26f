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
from sapwood.rollout.loaded_env import LoadedEnv
from sapwood.runtime.lifecycle import open_run

RANDOM_ATTEMPTS = 10
CONSTANTS = 5

Policy = Callable[[Sequence[Move]], Move]  # picks one of the allowed moves


def floors(recipe: Recipe) -> dict[str, float]:
    """Return the held-out success of random allowed actions, and that of the best constant policy.

    The constants are the first allowed action, and the commonest moves and answers of the reference
    solutions. If the environment lists no actions, the random policy draws from those too.
    """
    with open_run(recipe) as run:
        (loaded_env,) = run.envs
        (dataset,) = run.eval_datasets()
        solutions = [reference_of(task, loaded_env.tasks.env) for task in dataset.tasks]
        common_moves = _commonest([move for moves in solutions for move in moves])
        common_moves += _commonest([moves[-1] for moves in solutions if moves])

        async def success(policy: Policy, attempts: int = 1) -> float:
            tasks = [task for task in dataset.tasks for _ in range(attempts)]
            return fmean([await _play(loaded_env, recipe, task, policy, common_moves) for task in tasks])

        constants = [_first_allowed, *map(_always, common_moves)]
        return {
            "random allowed actions": run.wait(success(random.Random(0).choice, RANDOM_ATTEMPTS)),
            "best constant": max(run.wait(success(policy)) for policy in constants),
        }


async def _play(
    loaded_env: LoadedEnv, recipe: Recipe, task: Task, policy: Policy, default_moves: Sequence[Move]
) -> float:
    max_turns = recipe.harness.max_turns
    if loaded_env.team:
        max_turns += 1
    async with loaded_env.pool.open(task) as live:
        episode = ScriptedEpisode(await live.reset(0))
        while not episode.done and episode.turns < max_turns:
            allowed = await live.call("allowed_actions") or default_moves
            forbidden = _forbidden_repeats(episode, recipe.harness.repeats)
            choices = [move for move in allowed if as_reply(move, None) not in forbidden] or allowed
            move = policy(choices)
            if as_reply(move, None) in forbidden:
                move = choices[0]
            try:
                await episode.play_move(move, live, loaded_env.tasks.env)
            except Outage as outage:
                is_another_roles_move = loaded_env.team and outage.failure.part == "tasks"
                if not is_another_roles_move:
                    raise
                break
        score = await live.verify()
        return score.success


def _first_allowed(allowed: Sequence[Move]) -> Move:
    return allowed[0]


def _always(move: Move) -> Policy:
    return lambda _: move


def _forbidden_repeats(episode: ScriptedEpisode, rule: str) -> set[str]:
    """Apply the harness's rule on repeats, which is its only part that helps a policy that reads nothing."""
    opening = tuple(message.text for message in episode.opening)
    states = [opening, *(exchange.results for exchange in episode.exchanges)]
    replies = [as_reply(exchange.move, None) for exchange in episode.exchanges]
    return forbidden_actions(replies, states, rule)


def _commonest(moves: Sequence[Move]) -> list[Move]:
    by_text = {repr(move): move for move in moves}
    return [by_text[text] for text, _ in Counter(map(repr, moves)).most_common(CONSTANTS)]
