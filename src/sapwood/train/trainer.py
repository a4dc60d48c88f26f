"""One step of training: sample, credit, learn."""

import functools
import time
from dataclasses import dataclass

from sapwood.core.episode import Episode, Group
from sapwood.credit.grpo import grpo
from sapwood.learn.batches import WeightedRow, weigh
from sapwood.learn.learner import Learner, Update
from sapwood.learn.losses import clipped_surrogate
from sapwood.learn.schedule import learning_rate
from sapwood.model.policy import Policy
from sapwood.model.sampler import Usage
from sapwood.rollout.plan import group_by_id, training_plan
from sapwood.train.local_agent import LocalAgent
from sapwood.train.venue import Venue


@dataclass(frozen=True)
class Batch:
    step: int
    groups: list[Group]
    usage: Usage
    seconds: float

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group.episodes]


@dataclass(frozen=True)
class Lesson:
    """What learning from a batch came to."""

    compared: list[Group]  # without the episodes that were dropped for hitting a limit
    update: Update
    lr: float
    seconds: float


class Trainer:
    def __init__(self, venue: Venue, policy: Policy) -> None:
        self._recipe = recipe = venue.recipe
        self._decks = venue.decks("train")
        self.agent = LocalAgent(venue, policy)
        loss = functools.partial(clipped_surrogate, clip=recipe.algorithm.clip)
        self.learner = Learner(
            policy, recipe.learner, loss, temperature=recipe.rollout.temperature, kl=recipe.algorithm.kl
        )

    def sample(self, step: int) -> Batch:
        started, recipe = time.perf_counter(), self._recipe
        plan = training_plan(
            self._decks,
            seed=recipe.seed,
            step=step,
            tasks_per_step=recipe.algorithm.tasks_per_step,
            group_size=recipe.algorithm.group_size,
        )
        groups = group_by_id(self.agent.play(plan, recipe.rollout.temperature))
        return Batch(step, groups, self.agent.sampler.usage, time.perf_counter() - started)

    def learn(self, batch: Batch) -> Lesson:
        started, groups = time.perf_counter(), batch.groups
        if self._recipe.algorithm.truncated == "drop":
            groups = [Group(g.id, tuple(e for e in g.episodes if not e.truncated)) for g in groups]
        lr = learning_rate(self._recipe.learner, batch.step, self._recipe.steps)
        update = self.learner.update(self.weighted_rows(groups), lr)
        return Lesson(groups, update, lr, time.perf_counter() - started)

    def weighted_rows(self, groups: list[Group]) -> list[WeightedRow]:
        algorithm, harness = self._recipe.algorithm, self._recipe.harness
        credited = grpo(groups, divide_by_std=algorithm.divide_by_std)
        return weigh(credited, algorithm.aggregation, harness.max_turns * harness.max_turn_tokens)
