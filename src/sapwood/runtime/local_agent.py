import logging
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any

from sapwood.config.harness import HarnessSettings
from sapwood.core.errors import InputError
from sapwood.harness.harness import Harness
from sapwood.harness.token_client import LocalVoice
from sapwood.learn.replica import InPlace, MakeReplica
from sapwood.model.hardware import choose_hardware
from sapwood.model.policy import Policy
from sapwood.model.sampler import Engine, LocalSampler
from sapwood.rollout.loaded_env import Arena
from sapwood.runtime.agent import Agent, T
from sapwood.runtime.context import Venue
from sapwood.runtime.role_policies import Cast

log = logging.getLogger(__name__)


class LocalAgent(Agent):
    """Its weights are in this process. By default it samples here too, on the thread that calls `run`."""

    def __init__(
        self,
        venue: Venue,
        policy: Policy,
        sampler: Engine | None = None,
        make_replica: MakeReplica = InPlace,
        cast: Cast | None = None,
    ) -> None:
        self.policy = policy
        self.make_replica = make_replica
        self.cast = cast or Cast({})
        self.sampler = sampler = sampler or LocalSampler(policy, venue.recipe.rollout.cache_gb)
        settings = venue.recipe.harness
        room = "the server's context length" if venue.recipe.sampler.server else "rollout.cache_gb"
        if sampler.capacity < min(policy.context_limit, settings.max_context_tokens or 0):
            raise InputError(
                f"The sampler's cache holds {sampler.capacity} tokens, less than one context. "
                f"Raise {room}, or lower harness.max_context_tokens."
            )
        limit = min(policy.context_limit, sampler.capacity)
        if limit < policy.context_limit and not settings.max_context_tokens:
            log.info("Contexts are limited to the %d tokens that %s has room for.", limit, room)
        self._context_limit = limit
        super().__init__(venue, self.cast)

    @property
    def place(self) -> str:
        """Where it learns and samples, in words. The policy here may be only a copy in main memory."""
        recipe = self.venue.recipe
        counts = {
            "learners": recipe.cluster.learners * (recipe.cluster.learners > 1),
            "samplers": recipe.cluster.samplers,
            "workers": recipe.cluster.env_workers,
            f"{recipe.sampler.server} servers": len(recipe.sampler.urls),
        }
        return ", ".join(
            [str(choose_hardware(recipe.model)), *(f"{kind}: {n}" for kind, n in counts.items() if n)]
        )

    @property
    def voice(self) -> LocalVoice:
        """Of no environment."""
        policy, settings = self.policy, self.venue.recipe.harness
        return LocalVoice.of(settings, policy.processor, self.sampler, self._context_limit, policy.stop_ids)

    def in_harness(self, settings: HarnessSettings) -> Agent:
        venue = self.venue.with_harness(settings)
        return LocalAgent(venue, self.policy, self.sampler, self.make_replica, self.cast)

    def at(self, venue: Venue) -> "LocalAgent":
        """These weights in another venue, sampled here."""
        return LocalAgent(venue, self.policy, cast=Cast(self.cast.policies, venue.recipe.rollout.cache_gb))

    def run(self, play: Coroutine[Any, Any, T]) -> T:
        try:
            self.sampler.catch_up()
        except BaseException:
            play.close()
            raise
        return super().run(play)

    def _serve(self, work: Future[T]) -> T:
        return self.sampler.serve(work)

    def _own_harness(self, arena: Arena, settings: HarnessSettings) -> Harness:
        policy = self.policy
        return arena.local_harness(
            settings, policy.processor, self.sampler, self._context_limit, policy.stop_ids
        )
