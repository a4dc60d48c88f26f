"""Sapwood's side: the steps that `sapwood train` takes, with its default settings."""

import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.step_time.isolated import peak_gb
from sapwood.algorithms.method import methods_of
from sapwood.config.settings import Recipe
from sapwood.core.episode import Credited, Episode
from sapwood.core.metrics import Metrics
from sapwood.model.cpu.matmul import matmul
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.local_agent import LocalAgent
from sapwood.runtime.tiny_cache import starting_policy
from sapwood.train.buffer import RolloutBatch
from sapwood.train.callbacks import LoopCallbacks
from sapwood.train.loop import train_loop
from sapwood.train.metrics import UpdateResult
from sapwood.train.stage_learner import SHARED
from sapwood.train.state import TrainState
from sapwood.train.trainable import trainable_groups

WARM_UP_STEP = 100

aten = torch.ops.aten


@dataclass(frozen=True)
class SapwoodRun:
    steps: list[Metrics]
    peak_gb: float
    first_episodes: list[Episode]
    matmul_gflops: float  # through the library that the update uses
    torch_mm_gflops: float  # through `torch.mm`, which on AMD is far slower
    update_gflop: float
    attention_gflop: float  # the part of `update_gflop` that is attention

    def total(self, key: str) -> float:
        return sum(step[key] or 0 for step in self.steps)

    def __str__(self) -> str:
        return f"{self.total('time/step') / len(self.steps):.1f} s a step, {self.peak_gb:.2f} GB"


class _StepLog(LoopCallbacks):
    """Keeps each step, and measures the machine between steps, as a shared machine's speed drifts."""

    def __init__(self) -> None:
        self.batches: list[RolloutBatch] = []
        self.metrics: list[Metrics] = []
        self.rates: list[float] = []
        self.plain_rates: list[float] = []

    def after_step(self, batch: RolloutBatch, update: UpdateResult, metrics: Metrics) -> None:
        self.batches.append(batch)
        self.metrics.append(metrics)
        self.rates += _matmul_rates(matmul)
        self.plain_rates += _matmul_rates(torch.mm)


def run_sapwood(recipe: Recipe, steps: int, count_operations: bool) -> SapwoodRun:
    with open_run(recipe) as run:
        agent = LocalAgent(run, starting_policy(run, recipe.model))
        state = TrainState(agent, methods_of(recipe), run.datasets("train"))
        # As TRL's, the warm-up is untimed and changes no weights.
        warm_up = state.collect_rollouts(WARM_UP_STEP)
        rows = state.learner.weighted_rows(_advantages(state, warm_up))
        state.learner.by_owner[SHARED].backward(rows, state.method.objective)
        agent.policy.clear_gradients()

        log = _StepLog()
        train_loop(state, range(1, steps + 1), log)
        peak = peak_gb()
        total, attention = _count_update(state, log.batches) if count_operations else (0, 0)
    return SapwoodRun(
        steps=log.metrics,
        peak_gb=peak,
        first_episodes=log.batches[0].episodes,
        matmul_gflops=median(log.rates),
        torch_mm_gflops=median(log.plain_rates),
        update_gflop=total / 1e9,
        attention_gflop=attention / 1e9,
    )


def _advantages(state: TrainState, batch: RolloutBatch) -> list[Credited]:
    groups = trainable_groups(batch.groups, state.method.settings, random.Random(0))
    return state.method.advantages(groups, {}, {})


def _matmul_rates(multiply: Callable[[torch.Tensor, torch.Tensor], object], size: int = 2048) -> list[float]:
    matrix = torch.randn(size, size)
    rates = []
    for _ in range(10):
        started = time.perf_counter()
        multiply(matrix, matrix)
        rates.append(2 * size**3 / (time.perf_counter() - started) / 1e9)
    return rates[1:]


def _count_update(state: TrainState, batches: list[RolloutBatch]) -> tuple[int, int]:
    """Repeat the updates, untimed, counting the matrix products that torch is asked for."""

    def attention(products: int, query_at: int) -> Any:
        return lambda *shapes, **_: 2 * products * math.prod(shapes[query_at]) * shapes[query_at + 1][2]

    forward = aten._scaled_dot_product_flash_attention_for_cpu
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    formulas = {
        torch.ops.mkldnn._linear_pointwise: lambda rows, weight, *_, **__: 2 * math.prod(rows) * weight[0],
        forward: attention(2, 0),
        backward: attention(5, 1),
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        for step, batch in enumerate(batches, 1):
            state.learner.update_policy(_advantages(state, batch), step, random.Random(0))
    counts = counter.get_flop_counts().get("Global", {})
    return sum(counts.values()), counts.get(forward, 0) + counts.get(backward, 0)
