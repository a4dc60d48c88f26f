"""Everything of a run that needs no model, made and checked before one loads."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from sapwood.core.background import BackgroundLoop
from sapwood.core.errors import InputError
from sapwood.envs.catalog import TaskSet, find_env, load_tasks
from sapwood.envs.live import EnvPool
from sapwood.recipes.settings import Recipe
from sapwood.rollout.prompt import Prompt, write_prompt


@dataclass(frozen=True)
class Stage:
    recipe: Recipe
    tasks: TaskSet
    prompt: Prompt
    pool: EnvPool
    loop: BackgroundLoop


@contextlib.contextmanager
def open_stage(recipe: Recipe) -> Iterator[Stage]:
    tasks = load_tasks(find_env(recipe.env))
    if not tasks.split("train"):
        raise InputError(f"{recipe.env.name} has no training tasks. Give some the split train.", "tasks")
    if recipe.eval.tasks and not tasks.split("test"):
        raise InputError(
            f"{recipe.env.name} has no held-out tasks. Give some the split test, or set eval.tasks=0.",
            "tasks",
        )
    pool, loop = EnvPool(tasks.source, recipe.rollout), BackgroundLoop()
    try:
        yield Stage(
            recipe, tasks, loop.submit(write_prompt(tasks.env, pool, recipe.harness)).result(), pool, loop
        )
    finally:
        loop.close(pool.close)
