"""Both sides of a workload, with TRL tuned first, and the metrics that follow."""

import functools
import sys
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch

from benchmarks.step_time.isolated import run_isolated
from benchmarks.step_time.sapwood_arm import run_sapwood
from benchmarks.step_time.trl_arm import TrlSettings, run_trl
from benchmarks.step_time.workloads import WORKLOADS
from sapwood.config.settings import Recipe
from sapwood.core.episode import Episode

MAX_TUNED_GB = 12  # a micro-batch that takes more is not chosen
MAX_SLOWDOWN = 1.05  # over the best micro-batch so far, at which tuning stops


def compare(
    name: str,
    model: str | None,
    steps: int | None = None,
    earlier: Mapping[str, Any] | None = None,
    *,
    keeps_trl: bool = False,
) -> dict[str, Any]:
    """Time both sides. An `earlier` result gives TRL's settings, or with `keeps_trl` its times too."""
    workload = WORKLOADS[name]
    recipe = workload.recipe(model)
    steps = steps or workload.steps
    ours = measure(f"{name}: Sapwood", run_sapwood, recipe, steps)
    time_in = functools.partial(time_trl, name, recipe, ours.first_episodes, steps)
    if not earlier:
        trl = {dtype: time_in(dtype, workload.trl_micro_batch) for dtype in trl_dtypes()}
    elif keeps_trl:
        trl = earlier["trl"]
    else:
        dtype = earlier["trl_fastest"]
        trl = {dtype: time_in(dtype, earlier["trl"][dtype]["micro_batch"])}
    fastest = min(trl, key=lambda dtype: fmean(trl[dtype]["step_seconds"]))
    return {
        "speedup": fmean(trl[fastest]["step_seconds"]) / (ours.total("time/step") / steps),
        "memory_ratio": ours.peak_gb / trl[fastest]["peak_gb"],
        "limit_share": ours.limit_share,
        "tree_share": ours.total("tokens/tree") / ours.total("tokens/flat"),
        "best_gflops": ours.best_gflops,
        "turns": ours.total("episodes/turns") / steps,
        "sapwood": {
            "dtype": ours.dtype,
            "step_seconds": [step["time/step"] for step in ours.steps],
            "sample_seconds": [step["time/sample"] for step in ours.steps],
            "tree_tokens": [step["tokens/tree"] for step in ours.steps],
            "flat_tokens": [step["tokens/flat"] for step in ours.steps],
            "peak_gb": ours.peak_gb,
        },
        "trl": trl,
        "trl_fastest": fastest,
        "trl_was_kept": bool(earlier) and keeps_trl,
    }


def time_trl(
    name: str, recipe: Recipe, episodes: list[Episode], steps: int, dtype: str, micro_batch: int | None
) -> dict[str, Any]:
    tuning = {} if micro_batch else tune_trl(recipe, dtype, episodes)
    settings = TrlSettings(micro_batch or min(tuning, key=tuning.__getitem__), dtype)
    run = measure(f"{name}: {settings}", run_trl, recipe, settings, episodes, steps)
    return vars(run) | {"micro_batch": settings.micro_batch, "tuning_seconds_per_episode": tuning}


def trl_dtypes() -> list[str]:
    # A CPU without instructions for bfloat16 emulates it, and is several times slower in it.
    capabilities = torch.cpu.get_capabilities()
    if any(capabilities.get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16")):
        return ["float32", "bfloat16"]
    return ["float32"]


def tune_trl(recipe: Recipe, dtype: str, episodes: list[Episode]) -> dict[int, float]:
    """Time TRL's update per episode, doubling the micro-batch until that rises or memory runs out."""
    seconds: dict[int, float] = {}
    size = 1
    while len(episodes) % size == 0:
        replay = episodes[: max(size, recipe.algorithm.group_size)]
        run = run_isolated(run_trl, recipe, TrlSettings(size, dtype), replay, None)
        if run is None or run.peak_gb > MAX_TUNED_GB:
            break
        seconds[size] = run.step_seconds[0] / len(replay)
        log(f"tuning {dtype}, micro-batch {size}: {seconds[size]:.2f} s an episode, {run.peak_gb:.1f} GB")
        if size >= 4 and seconds[size] > MAX_SLOWDOWN * min(seconds.values()):
            break
        size *= 2
    return seconds


def measure(label: str, *call: Any) -> Any:
    log(label)
    run = run_isolated(*call)
    if run is None:
        sys.exit(f"{label} ran out of memory.")
    log(f"  {run}")
    return run


def log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
