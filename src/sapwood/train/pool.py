"""`[pool]`: which training tasks a run keeps. It is decided once, and stored for a resume."""

import functools
import logging
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from statistics import fmean

from sapwood.core.digest import derive_seed
from sapwood.core.errors import InputError
from sapwood.core.task import Task
from sapwood.envs.checks.soundness import has_strong_verifier, is_solvable
from sapwood.envs.checks.survey import Survey
from sapwood.envs.duplicates import clusters, variety
from sapwood.eval.evaluator import play_watched
from sapwood.eval.scores import attempts_by_task
from sapwood.rollout.loaded_env import Arena
from sapwood.rollout.task_order import Deck, evaluation_plan
from sapwood.runs.records import POOL_FORMAT, Pool
from sapwood.runtime.agent import Agent
from sapwood.runtime.context import Venue

log = logging.getLogger(__name__)

Filter = Callable[[Arena, Sequence[Task]], Sequence[bool]]


def decks_of(pool: Pool | None, venue: Venue) -> list[Deck]:
    if pool is None:
        return venue.decks("train")
    dropped = "".join(f" pool.{key} dropped {len(names)}." for key, names in pool.dropped.items())
    log.info("Training on %d tasks, as varied as %.0f kinds.%s", len(pool.kept), pool.variety, dropped)
    kept = set(pool.kept)
    return [replace(d, tasks=[t for t in d.tasks if t.name_in(d.env) in kept]) for d in venue.decks("train")]


def choose_pool(agent: Agent) -> Pool | None:
    """None if the recipe filters nothing. `agent` has the run's first weights."""
    filters: dict[str, Filter] = {  # the cheapest first
        "solvable": functools.partial(_surveyed, agent, is_solvable),
        "strong_verifier": functools.partial(_surveyed, agent, has_strong_verifier),
        "success": functools.partial(_in_band, agent),
        "tasks": functools.partial(_drawn, agent),
    }
    dropped: dict[str, tuple[str, ...]] = {
        key: () for key in filters if getattr(agent.venue.recipe.pool, key)
    }
    if not dropped:
        return None
    kept, alike = list[str](), list[list[int]]()
    for arena in agent.venue.arenas:
        tasks = arena.tasks.split("train")
        for key in dropped:
            verdicts = list(zip(tasks, filters[key](arena, tasks), strict=True))
            dropped[key] += tuple(task.name_in(arena.label) for task, keep in verdicts if not keep)
            if not (tasks := [task for task, keep in verdicts if keep]):
                raise InputError(
                    f"pool.{key} leaves none of the tasks of {arena.tasks.name}. Loosen it.", "tasks"
                )
        kept += [task.name_in(arena.label) for task in tasks]
        alike += clusters(tasks, arena.tasks.env.columns)
    return Pool(POOL_FORMAT, tuple(kept), dropped, variety(alike))


def _surveyed(
    agent: Agent, test: Callable[[Survey, Task], Awaitable[bool]], arena: Arena, tasks: Sequence[Task]
) -> list[bool]:
    survey = Survey(arena.label, arena.tasks, arena.pool, tasks, agent.venue.recipe.rollout.concurrency)
    return agent.venue.wait(survey.each("Filtering", tasks, functools.partial(test, survey)))


def _in_band(agent: Agent, arena: Arena, tasks: Sequence[Task]) -> list[bool]:
    recipe = agent.venue.recipe
    assert recipe.pool.success
    if arena.pool.grader and arena.pool.grader.has_success is False:
        raise InputError(
            f"pool.success needs a success rate, and no reward function of {arena.tasks.name} is known to "
            "give one. Name the one that does in env.success."
        )
    low, high = recipe.pool.success
    seed = derive_seed(recipe.seed, "pool")
    plan = evaluation_plan([Deck(tasks, arena.label)], seed=seed, samples=recipe.pool.rollouts)
    log.info("Measuring the difficulty of %d tasks in %d episodes.", len(tasks), len(plan))
    attempts = attempts_by_task(play_watched(agent, plan, recipe.rollout.temperature))
    tries = (attempts.get(task.name_in(arena.label)) for task in tasks)
    return [successes is not None and low <= fmean(successes) <= high for successes in tries]


def _drawn(agent: Agent, _: Arena, tasks: Sequence[Task]) -> list[bool]:
    recipe = agent.venue.recipe
    ranks = random.Random(derive_seed(recipe.seed, "pool")).sample(range(len(tasks)), len(tasks))
    return [rank < (recipe.pool.tasks or len(tasks)) for rank in ranks]
