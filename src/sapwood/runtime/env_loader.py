"""Loads a recipe's environments, with their tasks, their pools and their layers."""

import functools
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sapwood.config.settings import EnvSettings, Recipe
from sapwood.core.digest import digest
from sapwood.core.errors import InputError
from sapwood.envs.catalog import find_env
from sapwood.envs.datasets.task_set import TaskSet, load_tasks
from sapwood.envs.layers.stack import LayerStack
from sapwood.envs.options import LoadLocal
from sapwood.envs.pool import EnvPool
from sapwood.envs.workers.fingerprint import EnvFingerprint, env_digests, state_before_import
from sapwood.proxy.function import HarnessFunction
from sapwood.rollout.loaded_env import LoadedEnv
from sapwood.runs.secrets import refuse_secrets


class EnvLoader:
    """Loads environments, and keeps the variants that layers ask for so that each loads once."""

    def __init__(self, load_local: LoadLocal | None = None) -> None:
        """`load_local` opens a local model that an environment consults, such as a judge."""
        self._load_local = load_local
        self.variants: dict[str, LoadedEnv] = {}

    def load(self, label: str, settings: EnvSettings, recipe: Recipe) -> LoadedEnv:
        # A worker process imports the user's code again. It gets these two states of `random`, so that
        # tasks which are drawn at random come out the same there.
        before_import = state_before_import(settings.name)
        source = find_env(settings, self._load_local if recipe.has_envs_in_process else None)
        before_tasks = random.getstate()
        tasks = load_tasks(source, recipe.tasks_version)

        pool = _make_pool(tasks, recipe)
        if pool.plays_in_workers:
            pool.expect_fingerprint(
                EnvFingerprint(before_import, before_tasks, env_digests(tasks.env, tasks.listed))
            )
        function = HarnessFunction(recipe.harness.function) if recipe.harness.function else None
        return LoadedEnv(label, tasks, pool, function)

    def variant(self, base: LoadedEnv, recipe: Recipe, options: Mapping[str, Any]) -> LoadedEnv:
        """Load `base` with other options, and without any task that `base` holds out."""
        key = digest(base.label, options)
        if key not in self.variants:
            refuse_secrets(options)
            env = self.load(base.label, base.tasks.source.settings.with_options(options), recipe)
            self.variants[key] = replace(
                env, tasks=env.tasks.without_eval_tasks_of(base.tasks, recipe.eval.split)
            )
        return self.variants[key]

    def layer_stacks(self, envs: Sequence[LoadedEnv], recipe: Recipe) -> dict[str, LayerStack]:
        """Put the recipe's layers around each environment. Raises `InputError` if one does not fit."""
        if not recipe.layers:
            return {}
        stacks = {}
        for env in envs:
            load_variant = functools.partial(self.variant, env, recipe)
            stacks[env.label] = LayerStack(recipe.layers, env.label, env, load_variant, recipe.seed)
        return stacks


def _make_pool(tasks: TaskSet, recipe: Recipe) -> EnvPool:
    """Tasks that cannot be pickled stay on threads, unless the recipe insists on other processes."""
    pool = EnvPool(tasks.source, recipe.rollout)
    if recipe.cluster.env_workers or recipe.rollout.isolation == "process":
        tasks.refuse_unpicklable()
    elif pool.plays_in_workers:
        try:
            tasks.refuse_unpicklable()
        except InputError as error:
            pool.stay_on_threads(str(error))
    return pool
