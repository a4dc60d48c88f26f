"""`[pool]`: which training tasks a run keeps. It is decided once, and stored for a resume."""

import functools
import logging
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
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


def datasets_of(pool: Pool | None, run: RunContext) -> list[TaskDataset]:
    """Return the training tasks that the pool keeps."""
    datasets = run.datasets("train")
    if pool is None:
        return datasets
    dropped = "".join(f" pool.{key} dropped {len(names)}." for key, names in pool.dropped.items())
    log.info("Training on %d tasks, as varied as %.0f kinds.%s", len(pool.kept), pool.variety, dropped)
    kept = set(pool.kept)
    return [
        replace(dataset, tasks=[task for task in dataset.tasks if task.name_in(dataset.env) in kept])
        for dataset in datasets
    ]


def choose_pool(agent: Agent) -> Pool | None:
    """Filter the tasks, or return None if the recipe has no filter. `agent` has the run's first weights."""
    run = agent.run
    keys = [key for key in _FILTERS if getattr(run.recipe.pool, key)]
    if not keys:
        return None
    dropped: dict[str, tuple[str, ...]] = dict.fromkeys(keys, ())
    kept: list[str] = []
    clusters: list[list[int]] = []
    for env in run.envs:
        tasks = env.tasks.split("train")
        for key in keys:
            verdicts = list(zip(tasks, _FILTERS[key](agent, env, tasks), strict=True))
            dropped[key] += tuple(task.name_in(env.label) for task, keep in verdicts if not keep)
            tasks = [task for task, keep in verdicts if keep]
            if not tasks:
                raise InputError(
                    f"pool.{key} leaves none of the tasks of {env.tasks.name}. Loosen it.", "tasks"
                )
        kept += [task.name_in(env.label) for task in tasks]
        clusters += duplicate_clusters(tasks, env.tasks.env.columns)
    return Pool(POOL_FORMAT, tuple(kept), dropped, variety(clusters))


def _pass_check(
    check: Callable[[EnvChecker, Task], Awaitable[bool]], agent: Agent, env: LoadedEnv, tasks: Sequence[Task]
) -> list[bool]:
    run = agent.run
    checker = EnvChecker(env.label, env.tasks, env.pool, tasks, run.recipe.rollout.concurrency)
    return run.wait(checker.map_tasks("Filtering", tasks, functools.partial(check, checker)))


def _have_success_in_band(agent: Agent, env: LoadedEnv, tasks: Sequence[Task]) -> list[bool]:
    recipe = agent.run.recipe
    assert recipe.pool.success
    if env.pool.grader and env.pool.grader.has_success is False:
        raise InputError(
            f"pool.success needs a success rate, and no reward function of {env.tasks.name} "
            "is known to give one. Name the one that does in env.success."
        )
    seed = derive_seed(recipe.seed, "pool")
    requests = evaluation_requests([TaskDataset(tasks, env.label)], seed=seed, samples=recipe.pool.rollouts)
    log.info("Measuring the difficulty of %d tasks in %d episodes.", len(tasks), len(requests))
    attempts = attempts_by_task(play_watched(agent, requests, recipe.rollout.temperature))
    low, high = recipe.pool.success
    by_task = [attempts.get(task.name_in(env.label)) for task in tasks]
    return [successes is not None and low <= fmean(successes) <= high for successes in by_task]


def _are_drawn(agent: Agent, env: LoadedEnv, tasks: Sequence[Task]) -> list[bool]:
    recipe = agent.run.recipe
    rng = random.Random(derive_seed(recipe.seed, "pool"))
    ranks = rng.sample(range(len(tasks)), len(tasks))
    return [rank < (recipe.pool.tasks or len(tasks)) for rank in ranks]


# By their key in `[pool]`, in the order in which they run. Each says, for every task, whether to keep it.
_FILTERS: Mapping[str, Callable[[Agent, LoadedEnv, Sequence[Task]], Sequence[bool]]] = {
    "solvable": functools.partial(_pass_check, is_solvable),
    "strong_verifier": functools.partial(_pass_check, has_strong_verifier),
    "success": _have_success_in_band,
    "tasks": _are_drawn,
}
