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
from sapwood.config.settings import Recipe
from sapwood.config.stages import stages_of
from sapwood.core.episode import Episode
from sapwood.core.metrics import Metrics
from sapwood.model.cpu.matmul import matmul
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.local_agent import LocalAgent
from sapwood.runtime.tiny_cache import starting_policy
from sapwood.train.algorithm import Algorithm
from sapwood.train.metrics import step_metrics
from sapwood.train.trainer import Batch, Trainer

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


def run_sapwood(recipe: Recipe, steps: int, count_operations: bool) -> SapwoodRun:
    with open_run(recipe) as run:
        agent = LocalAgent(run, starting_policy(run, recipe.model))
        trainer = Trainer(Algorithm(stages_of(recipe)[0], run), agent, run.datasets("train"))
        warm_up = trainer.sample(WARM_UP_STEP)  # as TRL's: untimed, and changing no weights
        rows = trainer.weighted_rows(trainer.credit(warm_up.groups, random.Random(0), {}))
        trainer.learner.backward(rows, trainer.algorithm.objective)
        trainer.learner.policy.clear_gradients()
        batches, metrics, rates, plain_rates = [], [], [], []
        for step in range(1, steps + 1):
            batches.append(batch := trainer.sample(step))
            metrics.append(step_metrics(batch, trainer.learn(batch)))
            rates += _matmul_rates(matmul)  # between the steps, as a shared machine's speed drifts
            plain_rates += _matmul_rates(torch.mm)
        peak = peak_gb()
        total, attention = _count_update(trainer, batches) if count_operations else (0, 0)
    return SapwoodRun(
        metrics, peak, batches[0].episodes, median(rates), median(plain_rates), total / 1e9, attention / 1e9
    )


def _matmul_rates(multiply: Callable[[torch.Tensor, torch.Tensor], object], size: int = 2048) -> list[float]:
    matrix = torch.randn(size, size)
    rates = []
    for _ in range(10):
        started = time.perf_counter()
        multiply(matrix, matrix)
        rates.append(2 * size**3 / (time.perf_counter() - started) / 1e9)
    return rates[1:]


def _count_update(trainer: Trainer, batches: list[Batch]) -> tuple[int, int]:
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
        for batch in batches:
            trainer.learn(batch)
    counts = counter.get_flop_counts().get("Global", {})
    return sum(counts.values()), counts.get(forward, 0) + counts.get(backward, 0)
