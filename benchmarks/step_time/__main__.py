"""python -m benchmarks.step_time [--json] [--workload NAME]... [--model NAME]"""

import argparse
import json
import platform
import sys
from importlib.metadata import version
from statistics import fmean
from typing import Any

import psutil

from benchmarks.step_time.isolated import MEMORY_LIMIT_GB, run_isolated
from benchmarks.step_time.sapwood_arm import SapwoodRun, run_sapwood
from benchmarks.step_time.trl_arm import TrlRun, TrlSettings, run_trl
from benchmarks.step_time.workloads import WORKLOADS, Workload
from sapwood.recipes.settings import Recipe

SCALE = 10


def main() -> None:
    parser = argparse.ArgumentParser(description="Time whole steps of Sapwood and of TRL on the CPU.")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    parser.add_argument("--model", help="a Hugging Face id or a folder; default: quickstart's")
    options = parser.parse_args()
    chosen = options.workload or list(WORKLOADS)
    results: dict[str, Any] = {
        "machine": {
            "platform": f"{platform.system()} {platform.machine()}",
            "cores": psutil.cpu_count(),
            "versions": {name: version(name) for name in ("torch", "transformers", "trl")},
        },
        "workloads": {name: compare(name, WORKLOADS[name].recipe(options.model)) for name in chosen},
    }
    if "shared" in chosen:
        results["scaling"] = scaling(WORKLOADS["shared"], options.model)
    print(json.dumps(results, indent=2) if options.json else as_text(results))


def compare(name: str, recipe: Recipe) -> dict[str, Any]:
    ours = within_limit(f"{name}: Sapwood", run_sapwood, recipe, True)
    tuning = tune_trl(name, recipe, ours)
    fastest = min(tuning, key=lambda size: tuning[size].step_seconds)
    theirs = within_limit(f"{name}: TRL, micro-batch {fastest}", run_trl, recipe, TrlSettings(fastest), False)
    lean = within_limit(f"{name}: TRL at its leanest", run_trl, recipe, TrlSettings(1, True), True)
    rate = ours.total("time/update") * ours.matmul_gflops
    return {
        "speedup": sum(theirs.step_seconds) / ours.total("time/step"),
        "memory_ratio": ours.peak_gb / theirs.peak_gb,
        "tree_share": ours.total("tokens/tree") / ours.total("tokens/flat"),
        "matmul_share": ours.update_gflop / rate,
        "matmul_share_without_attention": (ours.update_gflop - ours.attention_gflop) / rate,
        "matmul_gflops": ours.matmul_gflops,
        "turns": ours.total("episodes/turns") / len(ours.steps),
        "sapwood": {
            "step_seconds": [step["time/step"] for step in ours.steps],
            "sample_seconds": [step["time/sample"] for step in ours.steps],
            "flat_tokens": [step["tokens/flat"] for step in ours.steps],
            "peak_gb": ours.peak_gb,
        },
        "trl": vars(theirs) | {"micro_batch": fastest},
        "trl_leanest": vars(lean),
        "trl_tuning": {
            size: {"update_seconds": run.step_seconds[0], "peak_gb": run.peak_gb} for size, run in tuning.items()
        },
    }


def tune_trl(name: str, recipe: Recipe, ours: SapwoodRun) -> dict[int, TrlRun]:
    """Time TRL's update on the same episodes at each micro-batch that fits the memory limit."""
    runs = {}
    count = len(ours.first_episodes)
    for size in (size for size in range(1, count + 1) if count % size == 0):
        note(f"{name}: tuning TRL, micro-batch {size}")
        run = run_isolated(run_trl, recipe, TrlSettings(size), True, ours.first_episodes)
        if run is None or run.peak_gb > MEMORY_LIMIT_GB:
            break
        runs[size] = run
    return runs


def scaling(workload: Workload, model: str | None) -> dict[str, Any]:
    """The same steps with a batch ten times as large. A ratio of 1 is flat."""
    small, large = (
        within_limit(f"scaling: {scale} x the batch", run_sapwood, workload.recipe(model, scale), False)
        for scale in (1, SCALE)
    )

    def per_token(seconds: str, tokens: str) -> dict[str, float]:
        first, second = (1000 * run.total(seconds) / run.total(tokens) for run in (small, large))
        return {"small": first, "large": second, "ratio": second / first}

    return {
        "step_ms_per_tree_token": per_token("time/step", "tokens/tree"),
        "sampler_ms_per_token": per_token("time/sample", "tokens/sampler"),
        "update_ms_per_token": per_token("time/update", "tokens/learner"),
        "peak_gb": {"small": small.peak_gb, "large": large.peak_gb, "ratio": large.peak_gb / small.peak_gb},
    }


def within_limit(label: str, *call: Any) -> Any:
    note(label)
    return run_isolated(*call) or sys.exit(f"{label} needs more than {MEMORY_LIMIT_GB} GB.")


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def as_text(results: dict[str, Any]) -> str:
    lines = []
    for name, row in results["workloads"].items():
        ours, theirs = row["sapwood"], row["trl"]
        lines += [
            f"workloads.{name}.speedup {row['speedup']:.2f} "
            f"({fmean(ours['step_seconds']):.1f} s a step against {fmean(theirs['step_seconds']):.1f})",
            f"workloads.{name}.memory_ratio {row['memory_ratio']:.2f} ({ours['peak_gb']:.1f} GB against "
            f"{theirs['peak_gb']:.1f}; {row['trl_leanest']['peak_gb']:.1f} at TRL's leanest)",
            f"workloads.{name}.tree_share {row['tree_share']:.2f}",
            f"workloads.{name}.matmul_share {row['matmul_share']:.2f}",
        ]
    return "\n".join(lines + [f"scaling.{key}.ratio {row['ratio']:.2f}" for key, row in results.get("scaling", {}).items()])


if __name__ == "__main__":
    main()
