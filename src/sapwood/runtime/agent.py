"""A model in its harnesses, ready to play."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from sapwood.chat.endpoint import Endpoint
from sapwood.config.harness import HarnessSettings
from sapwood.config.loader import with_harness
from sapwood.config.models import ModelSettings
from sapwood.config.settings import Recipe
from sapwood.core.digest import digest
from sapwood.core.episode import Episode
from sapwood.core.errors import InputError
from sapwood.envs.options import open_endpoint
from sapwood.harness.harness import Harness
from sapwood.harness.team import TeamHarness
from sapwood.rollout.loaded_env import LoadedEnv
from sapwood.rollout.runner import OnEpisode, Runner
from sapwood.rollout.task_order import RolloutRequest
from sapwood.runtime.context import RunContext, open_run

if TYPE_CHECKING:
    from sapwood.runtime.role_policies import RolePolicies

T = TypeVar("T")


class Agent(ABC):
    def __init__(self, run: RunContext, role_policies: "RolePolicies | None") -> None:
        self.run, self._role_policies = run, role_policies
        self.harnesses = harnesses = {
            loaded_env.label: self._harness(loaded_env) for loaded_env in run.all_envs
        }
        cluster = run.recipe.cluster
        seats = cluster.env_workers * cluster.episodes_per_worker
        self.runner = Runner(harnesses, run.pools, run.recipe.rollout, seats, run.stacks)

    @property
    def harness_digest(self) -> str:
        return digest([self.harnesses[loaded_env.label].digest for loaded_env in self.run.envs])

    def play(
        self, plan: Sequence[RolloutRequest], temperature: float, on_episode: OnEpisode | None = None
    ) -> list[Episode]:
        return self.run_until_complete(self.runner.play(plan, temperature, on_episode))

    def run_until_complete(self, play: Coroutine[Any, Any, T]) -> T:
        work = self.run.loop.submit(play)
        return self._role_policies.serve(work, self._serve) if self._role_policies else self._serve(work)

    @abstractmethod
    def in_harness(self, settings: HarnessSettings) -> "Agent":
        """The same model, without loading or reaching it again."""

    @abstractmethod
    def _own_harness(self, loaded_env: LoadedEnv, settings: HarnessSettings) -> Harness:
        """For the shared model."""

    def _serve(self, work: Future[T]) -> T:
        return work.result()

    def _harness(self, loaded_env: LoadedEnv) -> Harness:
        run = self.run
        if not loaded_env.team:
            return self._own_harness(loaded_env, run.recipe.harness)
        roles = {name: self._role_harness(replace(loaded_env, role=name)) for name in loaded_env.team.roles}
        frozen = {name for name in roles if run.roles[name].weights == "frozen"}
        first = next(iter(roles.values()))
        return TeamHarness(
            run.recipe.harness, replace(first.prompt, env=loaded_env.team), first.client, roles, frozen
        )

    def _role_harness(self, loaded_env: LoadedEnv) -> Harness:
        run = self.run
        settings = with_harness(run.recipe, run.roles[loaded_env.role].harness).harness
        if endpoint := run.endpoints.get(loaded_env.role):
            return run.wait(loaded_env.endpoint_harness(settings, endpoint))
        if self._role_policies and loaded_env.role in self._role_policies.policies:
            return self._role_policies.harness(loaded_env, settings)
        return self._own_harness(loaded_env, settings)


class EndpointAgent(Agent):
    def __init__(
        self, run: RunContext, endpoint: Endpoint, role_policies: "RolePolicies | None" = None
    ) -> None:
        self._endpoint = endpoint
        super().__init__(run, role_policies)

    def in_harness(self, settings: HarnessSettings) -> Agent:
        return EndpointAgent(self.run.with_harness(settings), self._endpoint, self._role_policies)

    def _own_harness(self, loaded_env: LoadedEnv, settings: HarnessSettings) -> Harness:
        return self.run.wait(loaded_env.endpoint_harness(settings, self._endpoint))


@contextlib.contextmanager
def open_agent(run: RunContext, model: ModelSettings) -> Iterator[Agent]:
    if not model.url:
        from sapwood.runtime.local_agent import LocalAgent  # these load torch
        from sapwood.runtime.placement import load_role_policies, placed_agent
        from sapwood.runtime.warm_start import starting_policy

        if model is run.recipe.model:
            with placed_agent(run) as agent:
                yield agent
        else:  # the samplers elsewhere are taken
            policy = starting_policy(run, model)
            yield LocalAgent(run, policy, role_policies=load_role_policies(run, model, policy))
        return
    endpoint = open_endpoint(model)
    try:
        run.wait(endpoint.prepare())
        role_policies = None
        if any(run.local_model_of(name, model) for name in run.roles):
            from sapwood.runtime.placement import load_role_policies  # loads torch

            role_policies = load_role_policies(run, model)
        yield EndpointAgent(run, endpoint, role_policies)
    finally:
        run.wait(endpoint.close())


@contextlib.contextmanager
def agent_for(recipe: Recipe) -> Iterator[Agent]:
    """The recipe's model in a venue of its own, with the models that its environments consult."""
    with open_run(recipe) as run, open_agent(run, recipe.model) as agent:
        run.prepare_helpers()
        yield agent


def check_endpoint(recipe: Recipe, model: ModelSettings) -> None:
    for key in ("allowed_actions", "thinking_budget", "function"):
        if model.url and getattr(recipe.harness, key):
            raise InputError(f"harness.{key} works on tokens, which {model.url} does not give. Turn it off.")
