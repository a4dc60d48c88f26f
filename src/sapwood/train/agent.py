from collections.abc import Sequence

from sapwood.core.episode import Episode
from sapwood.core.errors import InputError
from sapwood.model.policy import Policy
from sapwood.model.sampler import LocalSampler
from sapwood.rollout.plan import Assignment
from sapwood.rollout.runner import Runner
from sapwood.train.stage import Stage


class Agent:
    """A policy in its harness, ready to play."""

    def __init__(self, stage: Stage, policy: Policy) -> None:
        self.policy = policy
        self.sampler = LocalSampler(policy, stage.recipe.rollout.cache_gb)
        self.harness = stage.prompt.harness(policy.tokenizer, policy.stop_ids, policy.context_limit)
        if self.sampler.capacity < self.harness.context_limit:
            if stage.recipe.harness.max_context_tokens:
                raise InputError(
                    f"The sampler's cache holds {self.sampler.capacity} tokens, less than one context. "
                    "Raise rollout.cache_gb, or lower harness.max_context_tokens."
                )
            self.harness = stage.prompt.harness(policy.tokenizer, policy.stop_ids, self.sampler.capacity)
        self._runner = Runner(self.harness, stage.pool, self.sampler, stage.recipe.rollout)
        self._loop = stage.loop

    def play(self, plan: Sequence[Assignment], temperature: float) -> list[Episode]:
        return self.sampler.serve(self._loop.submit(self._runner.play(plan, temperature)))
