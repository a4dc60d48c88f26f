"""Sapwood's side: the steps that `sapwood train` takes, with its default settings."""

import random
from dataclasses import dataclass

from benchmarks.step_time.isolated import peak_gb
from benchmarks.step_time.limit import best_gflops, step_gflop
from sapwood.algorithms.method import methods_of
from sapwood.config.settings import Recipe
from sapwood.core.episode import Episode
from sapwood.core.metrics import Metrics
from sapwood.model.policy import Policy
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.placement import placed_agent
from sapwood.train.buffer import RolloutBatch
from sapwood.train.callbacks import LoopCallbacks
from sapwood.train.loop import train_loop
from sapwood.train.metrics import UpdateResult
from sapwood.train.stage_learner import SHARED
from sapwood.train.state import TrainState
from sapwood.train.trainable import trainable_groups

WARM_UP_STEP = 100


@dataclass(frozen=True)
class SapwoodRun:
    steps: list[Metrics]
    peak_gb: float
    first_episodes: list[Episode]
    gflop: float  # that the steps need at least
    best_gflops: float  # the machine's best rate
    dtype: str

    def total(self, key: str) -> float:
        return sum(step[key] or 0 for step in self.steps)

    @property
    def limit_share(self) -> float:
        return self.gflop / self.best_gflops / self.total("time/step")

    def __str__(self) -> str:
        seconds = self.total("time/step") / len(self.steps)
        return f"{seconds:.1f} s a step, {self.peak_gb:.2f} GB, {self.limit_share:.2f} of the limit"


class _StepLog(LoopCallbacks):
    """Keeps each step, and measures the machine between steps, as a shared machine's speed drifts."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.batches: list[RolloutBatch] = []
        self.metrics: list[Metrics] = []
        self.rates = [best_gflops(policy)]
        self.gflop = 0.0

    def after_step(self, batch: RolloutBatch, update: UpdateResult, metrics: Metrics) -> None:
        self.batches.append(batch)
        self.metrics.append(metrics)
        self.rates.append(best_gflops(self._policy))
        self.gflop += step_gflop(self._policy, batch.episodes, update.credited)


def run_sapwood(recipe: Recipe, steps: int) -> SapwoodRun:
    with open_run(recipe) as run, placed_agent(run, trains=True) as agent:
        state = TrainState(agent, methods_of(recipe), run.datasets("train"))
        # As TRL's, the warm-up is untimed and changes no weights.
        warm_up = state.collect_rollouts(WARM_UP_STEP)
        groups = trainable_groups(warm_up.groups, state.method.settings, random.Random(0))
        rows = state.learner.weighted_rows(state.method.advantages(groups, {}, {}))
        state.learner.by_owner[SHARED].backward(rows, state.method.objective)
        agent.policy.clear_gradients()

        log = _StepLog(agent.policy)
        train_loop(state, range(1, steps + 1), log)
    dtype = agent.policy.hardware.dtype_name
    return SapwoodRun(log.metrics, peak_gb(), log.batches[0].episodes, log.gflop, max(log.rates), dtype)
