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
from sapwood.envs.checks.checker import EnvChecker
from sapwood.envs.checks.soundness import has_strong_verifier, is_solvable
from sapwood.envs.datasets.duplicates import duplicate_clusters, variety
from sapwood.eval.evaluator import play_watched
from sapwood.rollout.loaded_env import LoadedEnv
from sapwood.rollout.outcomes import attempts_by_task
from sapwood.rollout.task_order import TaskDataset, evaluation_requests
from sapwood.runs.records import POOL_FORMAT, Pool
from sapwood.runtime.agent import Agent
from sapwood.runtime.context import RunContext

log = logging.getLogger(__name__)

Filter = Callable[[LoadedEnv, Sequence[Task]], Sequence[bool]]


def datasets_of(pool: Pool | None, run: RunContext) -> list[TaskDataset]:
    if pool is None:
        return run.datasets("train")
    dropped = "".join(f" pool.{key} dropped {len(names)}." for key, names in pool.dropped.items())
    log.info("Training on %d tasks, as varied as %.0f kinds.%s", len(pool.kept), pool.variety, dropped)
    kept = set(pool.kept)
    return [replace(d, tasks=[t for t in d.tasks if t.name_in(d.env) in kept]) for d in run.datasets("train")]


def choose_pool(agent: Agent) -> Pool | None:
    """None if the recipe filters nothing. `agent` has the run's first weights."""
    filters: dict[str, Filter] = {  # the cheapest first
        "solvable": functools.partial(_surveyed, agent, is_solvable),
        "strong_verifier": functools.partial(_surveyed, agent, has_strong_verifier),
        "success": functools.partial(_in_band, agent),
        "tasks": functools.partial(_drawn, agent),
    }
    dropped: dict[str, tuple[str, ...]] = {key: () for key in filters if getattr(agent.run.recipe.pool, key)}
    if not dropped:
        return None
    kept, alike = list[str](), list[list[int]]()
    for loaded_env in agent.run.envs:
        tasks = loaded_env.tasks.split("train")
        for key in dropped:
            verdicts = list(zip(tasks, filters[key](loaded_env, tasks), strict=True))
            dropped[key] += tuple(task.name_in(loaded_env.label) for task, keep in verdicts if not keep)
            if not (tasks := [task for task, keep in verdicts if keep]):
                raise InputError(
                    f"pool.{key} leaves none of the tasks of {loaded_env.tasks.name}. Loosen it.", "tasks"
                )
        kept += [task.name_in(loaded_env.label) for task in tasks]
        alike += duplicate_clusters(tasks, loaded_env.tasks.env.columns)
    return Pool(POOL_FORMAT, tuple(kept), dropped, variety(alike))


def _surveyed(
    agent: Agent,
    test: Callable[[EnvChecker, Task], Awaitable[bool]],
    loaded_env: LoadedEnv,
    tasks: Sequence[Task],
) -> list[bool]:
    checker = EnvChecker(
        loaded_env.label, loaded_env.tasks, loaded_env.pool, tasks, agent.run.recipe.rollout.concurrency
    )
    return agent.run.wait(checker.map_tasks("Filtering", tasks, functools.partial(test, checker)))


def _in_band(agent: Agent, loaded_env: LoadedEnv, tasks: Sequence[Task]) -> list[bool]:
    recipe = agent.run.recipe
    assert recipe.pool.success
    if loaded_env.pool.grader and loaded_env.pool.grader.has_success is False:
        raise InputError(
            f"pool.success needs a success rate, and no reward function of {loaded_env.tasks.name} "
            "is known to give one. Name the one that does in env.success."
        )
    low, high = recipe.pool.success
    seed = derive_seed(recipe.seed, "pool")
    plan = evaluation_requests(
        [TaskDataset(tasks, loaded_env.label)], seed=seed, samples=recipe.pool.rollouts
    )
    log.info("Measuring the difficulty of %d tasks in %d episodes.", len(tasks), len(plan))
    attempts = attempts_by_task(play_watched(agent, plan, recipe.rollout.temperature))
    tries = (attempts.get(task.name_in(loaded_env.label)) for task in tasks)
    return [successes is not None and low <= fmean(successes) <= high for successes in tries]


def _drawn(agent: Agent, _: LoadedEnv, tasks: Sequence[Task]) -> list[bool]:
    recipe = agent.run.recipe
    ranks = random.Random(derive_seed(recipe.seed, "pool")).sample(range(len(tasks)), len(tasks))
    return [rank < (recipe.pool.tasks or len(tasks)) for rank in ranks]
