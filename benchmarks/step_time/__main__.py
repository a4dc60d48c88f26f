"""python -m benchmarks.step_time [--json] [--only NAME]... [--model NAME] [--steps N]

Tuning TRL takes most of the time. `--trl-from FILE` and `--trl-tuned-in FILE` take it from an earlier result.
"""

import argparse
import json
import platform
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks.step_time.compare import compare
from benchmarks.step_time.conditions import CONDITIONS
from benchmarks.step_time.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description="Time whole steps of Sapwood and of TRL on the CPU.")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--only", action="append", choices=[*WORKLOADS, *CONDITIONS], help="default: all")
    parser.add_argument("--model", help="a Hugging Face id or a folder; default: quickstart's")
    parser.add_argument("--steps", type=int, help="of each workload; default: its own one to three")
    earlier = parser.add_mutually_exclusive_group()
    earlier.add_argument("--trl-from", type=Path, help="an earlier --json result, whose TRL side is kept")
    earlier.add_argument("--trl-tuned-in", type=Path, help="one whose fastest TRL settings are timed again")
    options = parser.parse_args()
    chosen = options.only or [*WORKLOADS, *CONDITIONS]
    earlier_file = options.trl_from or options.trl_tuned_in
    known = json.loads(earlier_file.read_text())["workloads"] if earlier_file else {}
    results: dict[str, Any] = {
        "machine": {
            "platform": f"{platform.system()} {platform.machine()}",
            "processor": torch.cpu.get_capabilities().get("cpu_name"),
            "threads": torch.get_num_threads(),
            "versions": {name: version(name) for name in ("torch", "transformers", "trl")},
        },
        "workloads": {
            name: compare(
                name, options.model, options.steps, known.get(name), keeps_trl=bool(options.trl_from)
            )
            for name in WORKLOADS
            if name in chosen
        },
        "conditions": {name: run(options.model) for name, run in CONDITIONS.items() if name in chosen},
    }
    print(json.dumps(results, indent=2) if options.json else as_text(results))


def as_text(results: dict[str, Any]) -> str:
    lines = []
    for name, row in results["workloads"].items():
        ours = row["sapwood"]
        theirs = row["trl"][row["trl_fastest"]]
        lines += [
            f"workloads.{name}.speedup {row['speedup']:.2f} ({fmean(ours['step_seconds']):.1f} s a step "
            f"against {fmean(theirs['step_seconds']):.1f} in {row['trl_fastest']})",
            f"workloads.{name}.memory_ratio {row['memory_ratio']:.2f} ({ours['peak_gb']:.1f} GB against "
            f"{theirs['peak_gb']:.1f})",
            f"workloads.{name}.limit_share {row['limit_share']:.2f}",
            f"workloads.{name}.tree_share {row['tree_share']:.2f}",
        ]
    lines += [f"conditions.{name}.ratio {row['ratio']:.2f}" for name, row in results["conditions"].items()]
    return "\n".join(lines)


if __name__ == "__main__":
    main()
