"""Sapwood's side: the steps that `sapwood train` takes, with its default settings."""

import math
import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.step_time.isolated import peak_gb
from sapwood.core.episode import Episode
from sapwood.recipes.settings import Recipe
from sapwood.train.loop import starting_policy
from sapwood.train.metrics import Metrics, step_metrics
from sapwood.train.stage import open_stage
from sapwood.train.trainer import Batch, Trainer

aten = torch.ops.aten


@dataclass(frozen=True)
class SapwoodRun:
    steps: list[Metrics]
    peak_gb: float
    first_episodes: list[Episode]
    matmul_gflops: float
    update_gflop: float
    attention_gflop: float  # the part of `update_gflop` that is attention

    def total(self, key: str) -> float:
        return sum(step[key] or 0 for step in self.steps)


def run_sapwood(recipe: Recipe, count_operations: bool) -> SapwoodRun:
    with open_stage(recipe) as stage:
        trainer = Trainer(stage, starting_policy(stage))
        batches, steps, rates = [], [], []
        for step in range(1, recipe.steps + 1):
            batches.append(batch := trainer.sample(step))
            steps.append(step_metrics(batch, trainer.learn(batch)))
            rates += _matmul_rates()  # between the steps, as a shared machine's speed drifts
        peak = peak_gb()
        total, attention = _count_update(trainer, batches) if count_operations else (0, 0)
    return SapwoodRun(steps, peak, batches[0].episodes, statistics.median(rates), total / 1e9, attention / 1e9)


def _matmul_rates(size: int = 2048) -> list[float]:
    matrix, out = torch.randn(size, size), torch.empty(size, size)
    rates = []
    for _ in range(10):
        started = time.perf_counter()
        torch.mm(matrix, matrix, out=out)
        rates.append(2 * size**3 / (time.perf_counter() - started) / 1e9)
    return rates[1:]


def _count_update(trainer: Trainer, batches: list[Batch]) -> tuple[int, int]:
    """Repeat the updates, untimed, counting the matrix products that torch is asked for."""

    def attention(products: int, query_at: int) -> Any:
        return lambda *shapes, **_: 2 * products * math.prod(shapes[query_at]) * shapes[query_at + 1][2]

    forward = aten._scaled_dot_product_flash_attention_for_cpu
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    formulas = {
        aten.addmm_: lambda _, left, right, **__: 2 * math.prod(left) * right[1],
        forward: attention(2, 0),
        backward: attention(5, 1),
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        for batch in batches:
            trainer.learn(batch)
    counts = counter.get_flop_counts().get("Global", {})
    return sum(counts.values()), counts.get(forward, 0) + counts.get(backward, 0)
