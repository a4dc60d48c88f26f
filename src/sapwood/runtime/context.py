"""Everything of a run that needs no model. `open_run` makes and checks it before a model loads."""

import functools
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from sapwood.chat.endpoint import Endpoint
from sapwood.config.objects.files import comparable
from sapwood.config.roles import RoleSettings
from sapwood.config.secrets import without_secrets
from sapwood.config.settings import Recipe
from sapwood.core import main_thread
from sapwood.core.background import BackgroundLoop
from sapwood.core.digest import digest
from sapwood.core.task import sample_tasks
from sapwood.envs.layers.stack import LayerStack
from sapwood.envs.pool import EnvPool
from sapwood.rollout.loaded_env import LoadedEnv
from sapwood.rollout.task_order import TaskDataset
from sapwood.runs.records import RunAttempt
from sapwood.runtime.commits import Commits
from sapwood.runtime.env_loader import EnvLoader
from sapwood.runtime.roles import roles_of

T = TypeVar("T")


@dataclass(frozen=True)
class RunContext:
    """A recipe, its environments, and the event loop on which their episodes run.

    A copy with another recipe shares the environments and the loop. Only `open_run` closes them.
    """

    recipe: Recipe
    envs: Sequence[LoadedEnv]
    ood: Sequence[LoadedEnv]  # out of domain, and only ever evaluated
    loop: BackgroundLoop
    endpoints: Mapping[str, Endpoint] = field(default_factory=dict)  # of the roles that have one
    loader: EnvLoader = field(default_factory=EnvLoader)
    tiny: Path | None = None  # the start of a resumed run, which may not be the `tiny` that is made now
    earlier_attempt: RunAttempt | None = None  # of the run that this one resumes, or is a trial run of
    commits: Commits = field(default_factory=dict)  # at which its models from the Hub are loaded
    answers: dict[tuple[str, str], str | None] = field(default_factory=dict)  # the cache of `with_answers`

    @property
    def all_envs(self) -> list[LoadedEnv]:
        return [*self.envs, *self.ood]

    @property
    def pools(self) -> dict[str, EnvPool]:
        return {env.label: env.pool for env in self.all_envs}

    @functools.cached_property
    def stacks(self) -> dict[str, LayerStack]:
        """The recipe's layers around each training environment, by its label."""
        return self.loader.layer_stacks(self.envs, self.recipe)

    @functools.cached_property
    def roles(self) -> dict[str, RoleSettings]:
        return roles_of(self.recipe.roles, self.all_envs)

    @property
    def trains_shared_weights(self) -> bool:
        """False only if every environment is a team, and no role of theirs plays on `[model]` itself."""
        teams = [env.team for env in self.envs if env.team]
        if not teams or len(teams) < len(self.envs):
            return True
        return any(self.roles[name].weights == "shared" for team in teams for name in team.roles)

    @functools.cached_property
    def tasks_digest(self) -> str:
        return digest([(env.label, env.tasks.digest) for env in self.all_envs])

    @property
    def state_digest(self) -> str:
        """A digest of the code, the options and the patches of the training environments."""
        states = []
        for env in self.envs:
            source = env.tasks.source
            patches = [patch.written() for patch in source.settings.patches]
            options = comparable(without_secrets(source.settings).options)
            states.append((source.code_digest(), options, *patches))
        return digest(states)

    def datasets(self, split: str, most: int | None = None) -> list[TaskDataset]:
        """Return up to `most` tasks of a split for each training environment."""
        return [
            TaskDataset(sample_tasks(env.tasks.split(split), most), env.label, env.weight)
            for env in self.envs
        ]

    def eval_datasets(self) -> list[TaskDataset]:
        return self.datasets(self.recipe.eval.split, self.recipe.eval.tasks)

    def validation_datasets(self) -> list[TaskDataset]:
        """Return the tasks that choose among checkpoints, which are never those of the result."""
        split = "dev" if self.recipe.eval.split == "validation" else "validation"
        return self.datasets(split, self.recipe.eval.tasks)

    def ood_datasets(self) -> list[TaskDataset]:
        # Tasks come from all splits, as none is trained on.
        return [
            TaskDataset(sample_tasks(env.tasks.tasks, self.recipe.eval.tasks), env.label) for env in self.ood
        ]

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the run's event loop, and block until it ends."""
        return main_thread.wait(self.loop.submit(coroutine))
