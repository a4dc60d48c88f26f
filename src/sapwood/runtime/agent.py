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
from sapwood.rollout.loaded_env import Arena
from sapwood.rollout.runner import OnEpisode, Runner
from sapwood.rollout.task_order import Assignment
from sapwood.runtime.context import Venue, open_venue

if TYPE_CHECKING:
    from sapwood.runtime.role_policies import Cast

T = TypeVar("T")


class Agent(ABC):
    def __init__(self, venue: Venue, cast: "Cast | None") -> None:
        self.venue, self._cast = venue, cast
        self.harnesses = harnesses = {arena.label: self._harness(arena) for arena in venue.everywhere}
        cluster = venue.recipe.cluster
        seats = cluster.env_workers * cluster.episodes_per_worker
        self.runner = Runner(harnesses, venue.pools, venue.recipe.rollout, seats, venue.stacks)

    @property
    def harness_digest(self) -> str:
        return digest([self.harnesses[arena.label].digest for arena in self.venue.arenas])

    def play(
        self, plan: Sequence[Assignment], temperature: float, on_episode: OnEpisode | None = None
    ) -> list[Episode]:
        return self.run(self.runner.play(plan, temperature, on_episode))

    def run(self, play: Coroutine[Any, Any, T]) -> T:
        work = self.venue.loop.submit(play)
        return self._cast.serve(work, self._serve) if self._cast else self._serve(work)

    @abstractmethod
    def in_harness(self, settings: HarnessSettings) -> "Agent":
        """The same model, without loading or reaching it again."""

    @abstractmethod
    def _own_harness(self, arena: Arena, settings: HarnessSettings) -> Harness:
        """For the shared model."""

    def _serve(self, work: Future[T]) -> T:
        return work.result()

    def _harness(self, arena: Arena) -> Harness:
        venue = self.venue
        if not arena.team:
            return self._own_harness(arena, venue.recipe.harness)
        roles = {name: self._role_harness(replace(arena, role=name)) for name in arena.team.roles}
        frozen = {name for name in roles if venue.roles[name].weights == "frozen"}
        first = next(iter(roles.values()))
        return TeamHarness(
            venue.recipe.harness, replace(first.prompt, env=arena.team), first.voice, roles, frozen
        )

    def _role_harness(self, arena: Arena) -> Harness:
        venue = self.venue
        settings = with_harness(venue.recipe, venue.roles[arena.role].harness).harness
        if endpoint := venue.endpoints.get(arena.role):
            return venue.wait(arena.endpoint_harness(settings, endpoint))
        if self._cast and arena.role in self._cast.policies:
            return self._cast.harness(arena, settings)
        return self._own_harness(arena, settings)


class EndpointAgent(Agent):
    def __init__(self, venue: Venue, endpoint: Endpoint, cast: "Cast | None" = None) -> None:
        self._endpoint = endpoint
        super().__init__(venue, cast)

    def in_harness(self, settings: HarnessSettings) -> Agent:
        return EndpointAgent(self.venue.with_harness(settings), self._endpoint, self._cast)

    def _own_harness(self, arena: Arena, settings: HarnessSettings) -> Harness:
        return self.venue.wait(arena.endpoint_harness(settings, self._endpoint))


@contextlib.contextmanager
def open_agent(venue: Venue, model: ModelSettings) -> Iterator[Agent]:
    if not model.url:
        from sapwood.runtime.local_agent import LocalAgent  # these load torch
        from sapwood.runtime.placement import load_cast, placed_agent
        from sapwood.runtime.warm_start import starting_policy

        if model is venue.recipe.model:
            with placed_agent(venue) as agent:
                yield agent
        else:  # the samplers elsewhere are taken
            policy = starting_policy(venue, model)
            yield LocalAgent(venue, policy, cast=load_cast(venue, model, policy))
        return
    endpoint = open_endpoint(model)
    try:
        venue.wait(endpoint.prepare())
        cast = None
        if any(venue.local_model_of(name, model) for name in venue.roles):
            from sapwood.runtime.placement import load_cast  # loads torch

            cast = load_cast(venue, model)
        yield EndpointAgent(venue, endpoint, cast)
    finally:
        venue.wait(endpoint.close())


@contextlib.contextmanager
def agent_for(recipe: Recipe) -> Iterator[Agent]:
    """The recipe's model in a venue of its own, with the models that its environments consult."""
    with open_venue(recipe) as venue, open_agent(venue, recipe.model) as agent:
        venue.prepare_helpers()
        yield agent


def check_endpoint(recipe: Recipe, model: ModelSettings) -> None:
    for key in ("allowed_actions", "thinking_budget", "function"):
        if model.url and getattr(recipe.harness, key):
            raise InputError(f"harness.{key} works on tokens, which {model.url} does not give. Turn it off.")
