import logging
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any

from sapwood.config.harness import HarnessSettings
from sapwood.core.errors import InputError
from sapwood.harness.harness import Harness
from sapwood.harness.token_client import TokenClient
from sapwood.learn.replica import InPlace, MakeReplica
from sapwood.model.hardware import choose_hardware
from sapwood.model.policy import Policy
from sapwood.model.sampler import Engine, LocalSampler
from sapwood.rollout.loaded_env import LoadedEnv
from sapwood.runtime.agent import Agent, T
from sapwood.runtime.context import RunContext
from sapwood.runtime.role_policies import RolePolicies

log = logging.getLogger(__name__)


class LocalAgent(Agent):
    """Its weights are in this process. By default it samples here too, on the calling thread."""

    def __init__(
        self,
        run: RunContext,
        policy: Policy,
        sampler: Engine | None = None,
        make_replica: MakeReplica = InPlace,
        role_policies: RolePolicies | None = None,
    ) -> None:
        self.policy = policy
        self.make_replica = make_replica
        self.role_policies = role_policies or RolePolicies({})
        self.sampler = sampler = sampler or LocalSampler(policy, run.recipe.rollout.cache_gb)
        settings = run.recipe.harness
        room = "the server's context length" if run.recipe.sampler.server else "rollout.cache_gb"
        if sampler.capacity < min(policy.context_limit, settings.max_context_tokens or 0):
            raise InputError(
                f"The sampler's cache holds {sampler.capacity} tokens, less than one context. "
                f"Raise {room}, or lower harness.max_context_tokens."
            )
        limit = min(policy.context_limit, sampler.capacity)
        if limit < policy.context_limit and not settings.max_context_tokens:
            log.info("Contexts are limited to the %d tokens that %s has room for.", limit, room)
        self._context_limit = limit
        super().__init__(run, self.role_policies)

    @property
    def place(self) -> str:
        """Where it learns and samples, in words. The policy here may be only a copy in main memory."""
        recipe = self.run.recipe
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
    def client(self) -> TokenClient:
        """Of no environment."""
        policy, settings = self.policy, self.run.recipe.harness
        return TokenClient.of(settings, policy.processor, self.sampler, self._context_limit, policy.stop_ids)

    def in_harness(self, settings: HarnessSettings) -> Agent:
        run = self.run.with_harness(settings)
        return LocalAgent(run, self.policy, self.sampler, self.make_replica, self.role_policies)

    def at(self, run: RunContext) -> "LocalAgent":
        """These weights in another venue, sampled here."""
        return LocalAgent(
            run,
            self.policy,
            role_policies=RolePolicies(self.role_policies.policies, run.recipe.rollout.cache_gb),
        )

    def run_until_complete(self, play: Coroutine[Any, Any, T]) -> T:
        try:
            self.sampler.sync_weights()
        except BaseException:
            play.close()
            raise
        return super().run_until_complete(play)

    def _serve(self, work: Future[T]) -> T:
        return self.sampler.serve(work)

    def _own_harness(self, loaded_env: LoadedEnv, settings: HarnessSettings) -> Harness:
        policy = self.policy
        return loaded_env.local_harness(
            settings, policy.processor, self.sampler, self._context_limit, policy.stop_ids
        )
