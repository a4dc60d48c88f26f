"""Both sides of a workload, with TRL tuned first, and the metrics that follow."""

import sys
from typing import Any

import torch

from benchmarks.step_time.isolated import MEMORY_LIMIT_GB, run_isolated
from benchmarks.step_time.sapwood_arm import run_sapwood
from benchmarks.step_time.trl_arm import TrlSettings, run_trl
from benchmarks.step_time.workloads import WORKLOADS
from sapwood.config.settings import Recipe
from sapwood.core.episode import Episode

SCALE = 10
MAX_SLOWDOWN = 1.05  # over the best micro-batch so far, at which tuning stops


def compare(name: str, model: str | None) -> dict[str, Any]:
    recipe = WORKLOADS[name].recipe(model)
    steps = WORKLOADS[name].steps
    ours = measure(f"{name}: Sapwood", run_sapwood, recipe, steps, True)
    trl = {}
    for dtype in trl_dtypes():
        tuning = tune_trl(recipe, dtype, ours.first_episodes)
        settings = TrlSettings(min(tuning, key=tuning.__getitem__), dtype)
        run = measure(f"{name}: {settings}", run_trl, recipe, settings, ours.first_episodes, steps)
        trl[dtype] = vars(run) | {
            "micro_batch": settings.micro_batch,
            "tuning_seconds_per_episode": tuning,
            "speedup": sum(run.step_seconds) / ours.total("time/step"),
            "memory_ratio": ours.peak_gb / run.peak_gb,
        }
    fastest = min(trl, key=lambda dtype: trl[dtype]["speedup"])
    lean = TrlSettings(1, fastest, gradient_checkpointing=True)
    possible_gflop = ours.total("time/update") * ours.matmul_gflops
    return {
        "speedup": trl[fastest]["speedup"],
        "memory_ratio": trl[fastest]["memory_ratio"],
        "tree_share": ours.total("tokens/tree") / ours.total("tokens/flat"),
        "matmul_share": ours.update_gflop / possible_gflop,
        "matmul_share_without_attention": (ours.update_gflop - ours.attention_gflop) / possible_gflop,
        "matmul_share_of_torch_mm": ours.update_gflop / ours.total("time/update") / ours.torch_mm_gflops,
        "matmul_gflops": ours.matmul_gflops,
        "torch_mm_gflops": ours.torch_mm_gflops,
        "turns": ours.total("episodes/turns") / steps,
        "sapwood": {
            "step_seconds": [step["time/step"] for step in ours.steps],
            "sample_seconds": [step["time/sample"] for step in ours.steps],
            "flat_tokens": [step["tokens/flat"] for step in ours.steps],
            "peak_gb": ours.peak_gb,
        },
        "trl": trl,
        "trl_fastest": fastest,
        "trl_leanest_gb": measure(f"{name}: {lean}", run_trl, recipe, lean, ours.first_episodes, 1).peak_gb,
    }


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
        if run is None or run.peak_gb > MEMORY_LIMIT_GB:
            break
        seconds[size] = run.step_seconds[0] / len(replay)
        log(f"tuning {dtype}, micro-batch {size}: {seconds[size]:.2f} s an episode, {run.peak_gb:.1f} GB")
        if size >= 4 and seconds[size] > MAX_SLOWDOWN * min(seconds.values()):
            break
        size *= 2
    return seconds


def scaling(name: str, model: str | None) -> dict[str, Any]:
    """Repeat the steps with a batch ten times as large. A ratio of 1 is flat."""
    workload = WORKLOADS[name]
    small, large = (
        measure(
            f"{name}: {scale} x the batch", run_sapwood, workload.recipe(model, scale), workload.steps, False
        )
        for scale in (1, SCALE)
    )

    def pair(first: float, second: float) -> dict[str, float]:
        return {"small": first, "large": second, "ratio": second / first}

    def per_token(seconds: str, tokens: str) -> dict[str, float]:
        return pair(*(1000 * run.total(seconds) / run.total(tokens) for run in (small, large)))

    return {
        "step_ms_per_flat_token": per_token("time/step", "tokens/flat"),
        "sampler_ms_per_token": per_token("time/sample", "tokens/sampler"),
        "update_ms_per_token": per_token("time/update", "tokens/learner"),
        "peak_gb": pair(small.peak_gb, large.peak_gb),
    }


def measure(label: str, *call: Any) -> Any:
    log(label)
    run = run_isolated(*call)
    if run is None:
        sys.exit(f"{label} ran out of memory. On a GPU, lower --scale.")
    log(f"  {run}")
    return run


def log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
