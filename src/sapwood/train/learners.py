"""A learner for the shared weights, and one for each role that trains its own."""

from collections.abc import Callable, Sequence

from sapwood.config.settings import LORA_LR_FACTOR, Recipe
from sapwood.core.episode import Credited
from sapwood.core.players import role_of
from sapwood.learn.batches import WeightedRow
from sapwood.learn.learner import Learner, UpdateStats
from sapwood.learn.losses import Objective
from sapwood.runtime.local_agent import LocalAgent

SHARED = ""

Weigh = Callable[[Sequence[Credited]], list[WeightedRow]]


class Learners:
    def __init__(self, agent: LocalAgent, recipe: Recipe, temperature: float) -> None:
        self.by_owner: dict[str, Learner] = {}
        self._lr_factors = {SHARED: 1.0}
        if agent.policy.trained:
            self.by_owner[SHARED] = Learner(agent.policy, recipe.learner, temperature, agent.make_replica)
        for role, policy in agent.role_policies.trained.items():
            self.by_owner[role] = Learner(policy, recipe.learner, temperature)
            own, usual = agent.run.roles[role].lr, agent.run.recipe.learner.lr
            adapts = bool(policy.settings.lora_rank) - bool(recipe.model.lora_rank)
            self._lr_factors[role] = own / usual if own and usual else LORA_LR_FACTOR**adapts

    def learn(
        self,
        updates: Sequence[Sequence[Credited]],
        weigh: Weigh,
        epochs: int,
        lr: float,
        objective: Objective,
    ) -> UpdateStats:
        measures = UpdateStats()
        for owner, learner in self.by_owner.items():
            rows = [weigh([entry for entry in update if self._owner(entry) == owner]) for update in updates]
            measures.add(learner.learn(rows * epochs, lr * self._lr_factors[owner], objective))
        return measures

    @property
    def are_diverging(self) -> bool:
        return any(learner.optimiser.skipped_in_a_row for learner in self.by_owner.values())

    def _owner(self, entry: Credited) -> str:
        return role if (role := role_of(entry.episode)) in self.by_owner else SHARED
