"""A model in its harnesses, ready to play."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from sapwood.chat.endpoint import Endpoint
from sapwood.core.digest import digest
from sapwood.core.episode import Episode
from sapwood.core.errors import InputError
from sapwood.envs.options import open_endpoint
from sapwood.recipes.harness import HarnessSettings
from sapwood.recipes.models import ModelSettings
from sapwood.recipes.settings import Recipe
from sapwood.rollout.dealing import Assignment
from sapwood.rollout.harness import Harness
from sapwood.rollout.runner import OnEpisode, Runner
from sapwood.train.venue import Venue

T = TypeVar("T")


class Agent(ABC):
    def __init__(self, venue: Venue, harnesses: Mapping[str, Harness]) -> None:
        self.harnesses = harnesses
        self.venue = venue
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
        return self.venue.wait(play)

    @abstractmethod
    def in_harness(self, settings: HarnessSettings) -> "Agent":
        """The same model, without loading or reaching it again."""


class EndpointAgent(Agent):
    def __init__(self, venue: Venue, endpoint: Endpoint) -> None:
        self._endpoint, settings = endpoint, venue.recipe.harness
        super().__init__(
            venue, {a.label: venue.wait(a.endpoint_harness(settings, endpoint)) for a in venue.everywhere}
        )

    def in_harness(self, settings: HarnessSettings) -> Agent:
        return EndpointAgent(self.venue.with_harness(settings), self._endpoint)


@contextlib.contextmanager
def open_agent(venue: Venue, model: ModelSettings) -> Iterator[Agent]:
    if not model.url:
        from sapwood.train.local_agent import LocalAgent  # these load torch
        from sapwood.train.placement import placed_agent
        from sapwood.train.warm_start import starting_policy

        if model is venue.recipe.model:
            with placed_agent(venue) as agent:
                yield agent
        else:  # the samplers elsewhere are taken
            yield LocalAgent(venue, starting_policy(venue, model))
        return
    endpoint = open_endpoint(model)
    try:
        venue.wait(endpoint.prepare())
        yield EndpointAgent(venue, endpoint)
    finally:
        venue.wait(endpoint.close())


def check_endpoint(recipe: Recipe, model: ModelSettings) -> None:
    for key in ("allowed_actions", "thinking_budget", "function"):
        if model.url and getattr(recipe.harness, key):
            raise InputError(f"harness.{key} works on tokens, which {model.url} does not give. Turn it off.")
