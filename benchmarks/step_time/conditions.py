"""Sapwood against itself: with ten times the batch or the turns, and beside a busy process."""

import subprocess
import sys
from typing import Any

from benchmarks.step_time.compare import measure
from benchmarks.step_time.sapwood_arm import SapwoodRun, run_sapwood
from benchmarks.step_time.workloads import WORKLOADS, quiz

SCALE = 10
FEW_TURNS = 8


def ten_times_the_batch(model: str | None) -> dict[str, Any]:
    recipes = [WORKLOADS["shared"].recipe(model, scale) for scale in (1, SCALE)]
    return _growth(*(measure("ten times the batch", run_sapwood, recipe, 1) for recipe in recipes))


def ten_times_the_turns(model: str | None) -> dict[str, Any]:
    recipes = [quiz(turns, tasks=1, group_size=4).recipe(model) for turns in (FEW_TURNS, SCALE * FEW_TURNS)]
    return _growth(*(measure("ten times the turns", run_sapwood, recipe, 1) for recipe in recipes))


def beside_a_busy_process(model: str | None) -> dict[str, Any]:
    workload = WORKLOADS["shared"]
    recipe = workload.recipe(model)
    alone = measure("alone", run_sapwood, recipe, workload.steps)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            beside = measure("beside a busy process", run_sapwood, recipe, workload.steps)
        finally:
            busy.kill()
    seconds = [run.total("time/step") / workload.steps for run in (alone, beside)]
    return {"step_seconds": seconds, "ratio": seconds[1] / seconds[0]}


def _growth(small: SapwoodRun, large: SapwoodRun) -> dict[str, Any]:
    """A `ratio` of 1 means that a token's time grows just as its arithmetic does, with attention's share."""
    runs = (small, large)
    seconds_per_gflop = [run.total("time/step") / run.gflop for run in runs]
    return {
        "tree_tokens": [run.total("tokens/tree") for run in runs],
        "ms_per_token": [1000 * run.total("time/step") / run.total("tokens/tree") for run in runs],
        "gflop_per_token": [run.gflop / run.total("tokens/tree") for run in runs],
        "peak_gb": [run.peak_gb for run in runs],
        "ratio": seconds_per_gflop[1] / seconds_per_gflop[0],
    }


CONDITIONS = {"batch": ten_times_the_batch, "turns": ten_times_the_turns, "busy": beside_a_busy_process}
