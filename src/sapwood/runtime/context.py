"""Everything of a run that needs no model, made and checked before one loads."""

import contextlib
import functools
import random
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from sapwood.chat.endpoint import Endpoint
from sapwood.chat.models import ChatModel
from sapwood.config.harness import HarnessSettings
from sapwood.config.models import ModelSettings
from sapwood.config.roles import RoleSettings
from sapwood.config.settings import TINY, EnvSettings, Recipe
from sapwood.core.background import BackgroundLoop
from sapwood.core.digest import digest
from sapwood.core.episode import Episode
from sapwood.core.errors import InputError
from sapwood.core.task import sample_tasks
from sapwood.envs.catalog import find_env
from sapwood.envs.datasets.task_set import TaskSet, load_tasks
from sapwood.envs.layers.stack import LayerStack
from sapwood.envs.options import open_endpoint
from sapwood.envs.pool import EnvPool
from sapwood.envs.workers.fingerprint import EnvFingerprint, env_digests, state_before_import
from sapwood.harness.parts.validation import check_harness_settings
from sapwood.proxy.function import HarnessFunction
from sapwood.rollout.loaded_env import LoadedEnv
from sapwood.rollout.task_order import TaskDataset
from sapwood.runs.secrets import refuse_hidden, refuse_secrets
from sapwood.runtime.cluster.connection import connected
from sapwood.runtime.roles import check_layers, check_roles, roles_of

if TYPE_CHECKING:
    from sapwood.runtime.cluster.env_workers import EnvWorkers

T = TypeVar("T")

ROLES = "roles"  # within a model's folder


@dataclass(frozen=True)
class RunContext:
    recipe: Recipe
    envs: Sequence[LoadedEnv]
    ood: Sequence[LoadedEnv]  # only ever evaluated
    loop: BackgroundLoop
    endpoints: Mapping[str, Endpoint] = field(default_factory=dict)  # of the roles that have one
    tiny: Path | None = None  # the start of a run that is resumed, if it is not what would be made now
    _answers: dict[tuple[str, str], str | None] = field(default_factory=dict)
    _variants: dict[str, LoadedEnv] = field(default_factory=dict)

    @property
    def all_envs(self) -> list[LoadedEnv]:
        return [*self.envs, *self.ood]

    @functools.cached_property
    def roles(self) -> dict[str, RoleSettings]:
        return roles_of(self.recipe, self.all_envs)

    @property
    def trains_shared_weights(self) -> bool:
        teams = [loaded_env.team for loaded_env in self.envs]
        roles = (self.roles[name] for team in teams if team for name in team.roles)
        return not (teams and all(teams)) or any(role.weights == "shared" for role in roles)

    def local_model_of(self, name: str, shared: ModelSettings) -> ModelSettings | None:
        """Of a role that has one apart from `shared`. The folder of a run's result holds its roles' too."""
        role = self.roles[name]
        # `eval.against` meets the same frozen roles.
        home = shared if role.trains_its_own else self.recipe.model
        if role.weights == "shared" or (model := role.model or home).url:
            return None
        changes: dict[str, Any] = {"lora_rank": model.lora_rank if role.weights == "own" else 0}
        if role.weights == "adapter":
            changes["lora_rank"] = role.lora_rank
        if role.is_saved and (saved := Path(home.name, ROLES, name)).is_dir():
            changes["name"] = str(saved)
        return model.model_copy(update=changes)

    @functools.cached_property
    def tasks_digest(self) -> str:
        return digest([(loaded_env.label, loaded_env.tasks.digest) for loaded_env in self.all_envs])

    @property
    def pools(self) -> dict[str, EnvPool]:
        return {loaded_env.label: loaded_env.pool for loaded_env in self.all_envs}

    @functools.cached_property
    def stacks(self) -> dict[str, LayerStack]:
        layers, seed = self.recipe.layers, self.recipe.seed
        return {
            a.label: LayerStack(layers, a.label, a, functools.partial(self.variant, a), seed)
            for a in self.envs
            if layers
        }

    def variant(self, home: LoadedEnv, options: Mapping[str, Any]) -> LoadedEnv:
        """`home`'s environment with other options, and without any task that `home` holds out."""
        if (key := digest(home.label, options)) not in self._variants:
            refuse_secrets(options)
            (loaded_env,) = _load_envs(
                {home.label: home.tasks.source.settings.with_options(options)}, self.recipe
            )
            self._variants[key] = replace(
                loaded_env, tasks=loaded_env.tasks.without_eval_tasks_of(home.tasks, self.recipe.eval.split)
            )
        return self._variants[key]

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.loop.submit(coroutine).result()

    def datasets(self, split: str, most: int | None = None) -> list[TaskDataset]:
        return [TaskDataset(sample_tasks(a.tasks.split(split), most), a.label, a.weight) for a in self.envs]

    def evaluated(self) -> list[TaskDataset]:
        return self.datasets(self.recipe.eval.split, self.recipe.eval.tasks)

    def evaluated_ood(self) -> list[TaskDataset]:
        """From all its splits, as none is trained on."""
        return [
            TaskDataset(sample_tasks(loaded_env.tasks.tasks, self.recipe.eval.tasks), loaded_env.label)
            for loaded_env in self.ood
        ]

    def require(self, split: str, mend: str = "") -> None:
        for loaded_env in self.envs:
            if not loaded_env.tasks.split(split):
                raise InputError(
                    f"{loaded_env.tasks.name} has no {split} tasks. Give some the split {split}{mend}.",
                    "tasks",
                )

    def check_harness(self) -> None:
        for loaded_env in self.all_envs:
            if (function := loaded_env.function) and self.recipe.layers and "env" not in function.reads:
                raise InputError(
                    f"Layers would not reach {function.name}. Give it the parameter env.", "harness"
                )
        check_harness_settings(self.recipe.harness, [loaded_env.tasks for loaded_env in self.all_envs])
        check_roles(self.recipe, self.all_envs, self.roles)
        check_layers(self.recipe, self.envs)

    def with_harness(self, settings: HarnessSettings) -> "RunContext":
        """The same tasks and environments. Only the first venue closes them."""
        run = replace(self, recipe=self.recipe.model_copy(update={"harness": settings}))
        run.check_harness()
        return run.with_examples()

    def with_own_model(self, other: Recipe) -> Recipe:
        """`tiny` as it is made here. Or each environment and prompt would get a warm start of its own."""
        if other.model.name != TINY or other.model.url:
            return other
        from sapwood.runtime.warm_start import tiny_model  # loads torch

        return other.model_copy(
            update={"model": other.model.model_copy(update={"name": str(tiny_model(self))})}
        )

    def with_examples(self) -> "RunContext":
        roles = self.recipe.roles.values()
        is_wanted = self.recipe.harness.examples or any(role.harness.get("examples") for role in roles)

        def ready(loaded_env: LoadedEnv) -> LoadedEnv:
            tasks = loaded_env.tasks.examples() if is_wanted and not loaded_env.examples else ()
            return replace(
                loaded_env,
                examples=loaded_env.examples or [self.wait(loaded_env.demonstrate(t)) for t in tasks],
            )

        return replace(self, envs=[*map(ready, self.envs)], ood=[*map(ready, self.ood)])

    def with_answers(self, episodes: Sequence[Episode]) -> list[Episode]:
        """For the log, where the doctor compares them with the replies. A fault here costs no episode."""
        envs, answers = (
            {loaded_env.label: loaded_env.tasks.env for loaded_env in self.all_envs},
            self._answers,
        )
        for episode in episodes:
            if _has_one_answer(episode) and (key := (episode.env, episode.task.id)) not in answers:
                answers[key] = None
                with contextlib.suppress(Exception):
                    if (answer := envs[episode.env].expected(episode.task)) is not None:
                        answers[key] = str(answer)
        return [replace(e, expected=answers[e.env, e.task.id]) if _has_one_answer(e) else e for e in episodes]

    def prepare_helpers(self) -> None:
        for loaded_env in self.all_envs:
            for model in loaded_env.tasks.source.models:
                self.wait(model.prepare())
        for endpoint in self.endpoints.values():
            self.wait(endpoint.prepare())


@contextlib.contextmanager
def open_run(recipe: Recipe, *, needs_env: bool = True) -> Iterator[RunContext]:
    refuse_hidden(recipe)
    if not recipe.env.members and (needs_env or recipe.model.name == TINY):
        user = "Only `sapwood serve` runs without one" if needs_env else "model.name=tiny is made from one"
        raise InputError(f"The recipe has no environment. {user}. Set env.name.")
    ood = recipe.eval.ood.members if recipe.eval.ood else {}
    ood = {f"ood/{label}".rstrip("/"): member for label, member in ood.items()}
    loaded_envs = _load_envs(recipe.env.members, recipe), _load_envs(ood, recipe)
    endpoints = {
        name: open_endpoint(role.model) for name, role in recipe.roles.items() if role.model and role.url
    }
    run = RunContext(recipe, *loaded_envs, BackgroundLoop(), endpoints)

    async def close() -> None:
        for loaded_env in (*run.all_envs, *run._variants.values()):
            await loaded_env.close()
        for endpoint in endpoints.values():
            await endpoint.close()

    with contextlib.ExitStack() as stack:
        try:
            run.check_harness()
            _ = run.stacks  # which checks them
            if workers := _join_cluster(run, stack):
                for loaded_env in run.all_envs:
                    loaded_env.pool.make_host = functools.partial(workers.host, loaded_env.label)
            for loaded_env in run.all_envs:
                run.wait(loaded_env.calibrate(recipe.steps, recipe.algorithm.group_size))
            yield run.with_examples()
        finally:
            run.loop.close(close)


def without_examples(recipe: Recipe) -> Recipe:
    """For where a broken worked example is a finding, and no reason to refuse."""
    return recipe.model_copy(update={"harness": recipe.harness.model_copy(update={"examples": False})})


def _load_envs(members: Mapping[str, EnvSettings], recipe: Recipe) -> list[LoadedEnv]:
    loaded_envs = []
    for label, settings in members.items():
        before_import = state_before_import(settings.name)
        source = find_env(settings, local_helper if recipe.has_envs_in_process else None)
        before_tasks = random.getstate()
        tasks = load_tasks(source, recipe.tasks_version)
        pool = _pool(tasks, recipe)
        if pool.plays_in_workers:
            pool.expect_fingerprint(
                EnvFingerprint(before_import, before_tasks, env_digests(tasks.env, tasks.listed))
            )
        function = HarnessFunction(recipe.harness.function) if recipe.harness.function else None
        loaded_envs.append(LoadedEnv(label, tasks, pool, function))
    return loaded_envs


def _pool(tasks: TaskSet, recipe: Recipe) -> EnvPool:
    pool = EnvPool(tasks.source, recipe.rollout)
    if recipe.cluster.env_workers or recipe.rollout.isolation == "process":
        tasks.refuse_unpicklable()
    elif pool.plays_in_workers:
        try:
            tasks.refuse_unpicklable()
        except InputError as error:
            pool.stay_on_threads(str(error))
    return pool


def _join_cluster(run: RunContext, stack: contextlib.ExitStack) -> "EnvWorkers | None":
    """The workers end with the venue's event loop."""
    if (settings := run.recipe.cluster).uses_ray:
        stack.enter_context(connected(settings))
    if not settings.env_workers:
        return None
    from sapwood.runtime.cluster.env_workers import EnvWorkers  # needs the extra

    workers = EnvWorkers(
        {loaded_env.label: loaded_env.tasks.source.settings for loaded_env in run.all_envs}, run.recipe
    )
    run.wait(workers.crew.start(settings.env_workers))
    return workers


def _has_one_answer(episode: Episode) -> bool:
    return episode.kind == "play" and episode.has_original_task


def local_helper(settings: ModelSettings) -> ChatModel:
    from sapwood.model.helper import LocalHelper  # loads torch

    return LocalHelper(settings)
