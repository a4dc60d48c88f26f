"""An agent whose weights are in this process, so that it can be trained."""

import logging
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any

from sapwood.config.harness import HarnessSettings
from sapwood.config.settings import Recipe
from sapwood.core.errors import InputError
from sapwood.harness.harness import Harness
from sapwood.harness.token_client import TokenClient
from sapwood.learn.replica import LocalReplica, MakeReplica
from sapwood.model.hardware import choose_hardware
from sapwood.model.policy import Policy
from sapwood.model.sampler import Engine, LocalSampler
from sapwood.model.truncation import truncating
from sapwood.rollout.harnesses import local_harness
from sapwood.rollout.loaded_env import LoadedEnv
from sapwood.runtime.agent import Agent, T
from sapwood.runtime.context import RunContext
from sapwood.runtime.role_policies import RolePolicies

log = logging.getLogger(__name__)


class LocalAgent(Agent):
    """A policy, its sampler and its harnesses. By default it samples here, on the calling thread."""

    def __init__(
        self,
        run: RunContext,
        policy: Policy,
        sampler: Engine | None = None,
        make_replica: MakeReplica = LocalReplica,
        role_policies: RolePolicies | None = None,
    ) -> None:
        self.policy = policy
        self.sampler = sampler or LocalSampler(policy, run.recipe.rollout.cache_gb)
        self._policy_sampler = truncating(self.sampler, run.recipe.rollout)
        self.make_replica = make_replica
        self.role_policies = role_policies or RolePolicies({}, run.recipe.rollout)
        self._context_limit = _context_limit(policy.context_limit, self.sampler.capacity, run.recipe)
        super().__init__(run, self.role_policies)

    def describe_hardware(self) -> str:
        """Say in words where it learns and samples."""
        recipe = self._recipe
        cluster = recipe.cluster
        counts = {
            "learners": cluster.learners if cluster.learners > 1 else 0,
            "samplers": cluster.samplers,
            "workers": cluster.env_workers,
            f"{recipe.sampler.server} servers": len(recipe.sampler.urls)
            or int(recipe.sampler.is_started_here),
        }
        # The policy here may be only a copy in main memory, but has the number type of the rest.
        device = f"{choose_hardware(recipe.model).device.type}, {self.policy.hardware.dtype_name}"
        return ", ".join([device, *(f"{kind}: {count}" for kind, count in counts.items() if count)])

    @property
    def client(self) -> TokenClient:
        """A client of the policy that is tied to no environment."""
        policy = self.policy
        return TokenClient.of(
            self._recipe.harness, policy.processor, self._policy_sampler, self._context_limit, policy.stop_ids
        )

    def in_run(self, run: RunContext) -> "LocalAgent":
        """Return an agent that plays another run with these weights, and samples in this process."""
        role_policies = RolePolicies(self.role_policies.policies, run.recipe.rollout)
        return LocalAgent(run, self.policy, role_policies=role_policies)

    def run_until_complete(self, rollouts: Coroutine[Any, Any, T]) -> T:
        """Bring the sampler's weights up to date, and then run `rollouts` as any agent does."""
        try:
            self.sampler.sync_weights()
        except BaseException:
            rollouts.close()  # or Python warns that it was never awaited
            raise
        return super().run_until_complete(rollouts)

    def _with_context(self, run: RunContext) -> Agent:
        return LocalAgent(run, self.policy, self.sampler, self.make_replica, self.role_policies)

    def _sample_until_done(self, work: Future[T]) -> T:
        return self.sampler.sample_until_done(work)

    def _shared_harness(self, env: LoadedEnv, settings: HarnessSettings) -> Harness:
        policy = self.policy
        return local_harness(
            env, settings, policy.processor, self._policy_sampler, self._context_limit, policy.stop_ids
        )


def _context_limit(model_limit: int, cache_tokens: int, recipe: Recipe) -> int:
    """Return the longest context that fits both the model and the sampler's KV cache."""
    requested = recipe.harness.max_context_tokens
    setting = "rollout.cache_gb"
    if recipe.sampler.server:
        setting = "the server's context length"
        model_limit -= 1  # which a server keeps back
    if requested and cache_tokens < min(model_limit, requested):
        raise InputError(
            f"The sampler's cache holds {cache_tokens} tokens, less than one context. "
            f"Raise {setting}, or lower harness.max_context_tokens."
        )
    if not requested and cache_tokens < model_limit:
        log.info("Contexts are limited to the %d tokens that %s has room for.", cache_tokens, setting)
    return min(model_limit, cache_tokens)
