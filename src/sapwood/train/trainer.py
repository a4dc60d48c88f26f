"""One step of training: sample, credit, learn. It never asks which algorithm it runs."""

import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.core.digest import derive_seed
from sapwood.core.episode import Credited, Episode, Group, demonstration_episode
from sapwood.core.message import Message
from sapwood.core.metrics import Metrics
from sapwood.core.players import groups_for_credit
from sapwood.credit.placebo import with_shuffled_rewards
from sapwood.envs.rewards.inputs import TrainerState
from sapwood.learn.batches import WeightedRow, minibatches, weighted_rows
from sapwood.learn.estimators import ESTIMATORS
from sapwood.learn.learner import Learner, UpdateStats
from sapwood.learn.schedule import learning_rate
from sapwood.model.sampler import SamplerUsage
from sapwood.rollout.context_distillation import UNAIDED_LAYER
from sapwood.rollout.table import Room
from sapwood.rollout.task_order import TaskDataset
from sapwood.runtime.local_agent import LocalAgent
from sapwood.train.algorithm import Algorithm
from sapwood.train.learners import SHARED, Learners
from sapwood.train.sources import MakeSource, own_play


@dataclass(frozen=True)
class Batch:
    step: int
    episodes: list[Episode]  # all that were played
    groups: list[Group]  # what the plan kept of them
    figures: Metrics  # of how stale they are, and of what was dropped
    usage: SamplerUsage
    seconds: float


@dataclass(frozen=True)
class Lesson:
    """What learning from a batch came to."""

    stage: int
    lost: bool  # failures left nothing to learn from, so it changed nothing, and a resume does it again
    dropped: frozenset[str]  # the ids of the episodes that were left out for being cut short
    credited: list[Credited]
    measures: UpdateStats
    figures: Metrics  # of the credit rule, the estimators and the auxiliary objective
    lr: float
    seconds: float


class Trainer:
    """Of one stage. It starts from the weights as they are, with a new optimiser."""

    def __init__(
        self,
        algorithm: Algorithm,
        agent: LocalAgent,
        datasets: Sequence[TaskDataset],
        make_source: MakeSource = own_play,
    ) -> None:
        self.algorithm, self.stage, self._agent = algorithm, algorithm.stage, agent
        self._recipe = recipe = self.stage.recipe
        harnesses, pools = agent.harnesses, agent.run.pools
        self._room = Room(
            recipe, datasets, harnesses, pools, agent.runner, algorithm.shaper, self.stage.index
        )
        self.supply = make_source(algorithm, self._room)
        temperature = 1.0 if recipe.algorithm.plan == "demonstrations" else recipe.rollout.temperature
        self.learners = Learners(agent, recipe, temperature)
        self.estimators = {
            name: kind(agent.policy, recipe) for name, kind in ESTIMATORS.items() if name in algorithm.reads
        }
        if algorithm.objective.needs_reference:
            for learner in self.learners.by_owner.values():
                learner.replica.freeze_reference()
        self.state: dict[str, Any] = algorithm.state()  # as of the last whole step

    @property
    def learner(self) -> Learner:
        """Of the shared weights."""
        return self.learners.by_owner[SHARED]

    @property
    def warmup_steps(self) -> int:
        """In which only the estimators learn."""
        steps = self._recipe.critic.warmup_steps
        tasks = sum(len(dataset.tasks) for dataset in self._room.datasets)
        epoch = -(-tasks // self._recipe.algorithm.tasks_per_step)
        return (epoch if steps == "epoch" else steps) if self.estimators else 0

    def sample(self, step: int) -> Batch:
        started, agent = time.perf_counter(), self._agent
        self._tell_reward_functions(step - 1)
        haul = agent.run_until_complete(
            agent.runner.with_watchdog(self.supply.take(step, agent.policy.version))
        )
        seconds = time.perf_counter() - started
        episodes = agent.runner.score_verifier_errors(haul.episodes)  # for the groups that were played apart
        return Batch(step, episodes, haul.groups, haul.figures, agent.sampler.usage, seconds)

    def learn(self, batch: Batch) -> Lesson:
        started = time.perf_counter()
        settings = self._recipe.algorithm
        figures = Metrics()
        rng = random.Random(derive_seed(self._recipe.seed, "learn", batch.step))
        step = self.stage.steps.index(batch.step) + 1
        lr = learning_rate(self._recipe.learner, step, len(self.stage.steps))
        credited = self.credit(batch.groups, rng, figures)
        updates = minibatches(credited, settings.minibatches, rng)
        warm = step > self.warmup_steps
        measures = self.learners.learn(
            updates, self.weighted_rows, settings.epochs * warm, lr, self.algorithm.objective
        )
        if lost := self._is_lost(batch, measures, credited):
            self.algorithm.restore(self.state)
        elif warm and settings.auxiliary and step % settings.auxiliary_every == 0:
            figures["auxiliary/loss"] = self._practise(batch.episodes, rng, lr * settings.auxiliary_weight)
        if (
            warm
            and not lost
            and (weaned := [Credited(e, 1.0) for e in batch.episodes if UNAIDED_LAYER in e.layers])
        ):
            figures["weaning/loss"] = self._imitate(weaned, lr)
        self.state = self.algorithm.state()
        self._tell_reward_functions(batch.step)
        dropped = frozenset(episode.id for episode in batch.episodes if self._drops(episode))
        seconds = time.perf_counter() - started
        return Lesson(self.stage.index, lost, dropped, credited, measures, figures, lr, seconds)

    def credit(self, groups: Sequence[Group], rng: random.Random, figures: Metrics) -> list[Credited]:
        """An episode without a score is in neither the baseline nor the loss."""
        settings = self._recipe.algorithm
        counted = [Group(group.id, tuple(filter(self._counts, group.episodes))) for group in groups]
        if not (groups := groups_for_credit(counted, per_role=settings.per_role)):
            return []
        if settings.shuffle_rewards:
            groups = with_shuffled_rewards(groups, rng)
        episodes = [episode for group in groups for episode in group.episodes]
        estimates = {name: estimator.estimate(episodes) for name, estimator in self.estimators.items()}
        credited = self.algorithm.credit(groups, estimates, figures)
        for name, estimator in self.estimators.items():
            figures |= estimator.fit(credited, estimates[name])
        return credited

    def weighted_rows(self, credited: Sequence[Credited]) -> list[WeightedRow]:
        harness = self._recipe.harness
        return weighted_rows(
            credited, self._recipe.algorithm.aggregation, harness.max_turns * harness.max_turn_tokens
        )

    def _tell_reward_functions(self, steps_done: int) -> None:
        tasks = sum(len(dataset.tasks) for dataset in self._room.datasets)
        epochs_per_step = self._recipe.algorithm.tasks_per_step / max(tasks, 1)
        for pool in self._room.pools.values():
            if pool.grader:
                pool.grader.trainer_state = TrainerState(
                    global_step=steps_done,
                    max_steps=self._recipe.steps,
                    epoch=steps_done * epochs_per_step,
                    num_train_epochs=math.ceil(self._recipe.steps * epochs_per_step),
                )

    def _counts(self, episode: Episode) -> bool:
        return bool(episode.score) and not self._drops(episode)

    def _drops(self, episode: Episode) -> bool:
        return episode.truncated and self._recipe.algorithm.truncated == "drop"

    def _is_lost(self, batch: Batch, measures: UpdateStats, credited: Sequence[Credited]) -> bool:
        if measures.grad_norms or (self.estimators and credited):
            return False
        scored = Counter(episode.group_id for episode in batch.episodes if self._counts(episode))
        return max(scored.values(), default=0) < 2 and any(e.score is None for e in batch.episodes)

    def _practise(self, episodes: Sequence[Episode], rng: random.Random, lr: float) -> float | None:
        """The auxiliary objective: one supervised update of its own, which touches no reward."""
        lessons = []
        for exercise in self.algorithm.exercises([e for e in episodes if e.kind != "prediction"], rng):
            messages = (*exercise.messages, Message.of("assistant", exercise.answer))
            turns = self._agent.harnesses[exercise.episode.env].token_client.tokenize_demonstration(
                messages, [len(messages) - 1]
            )
            lessons.append(Credited(demonstration_episode(turns), 1.0))
        return self._imitate(lessons, lr)

    def _imitate(self, lessons: Sequence[Credited], lr: float) -> float | None:
        losses = self.learner.learn([weighted_rows(lessons)], lr).losses
        return losses[0] if losses else None
