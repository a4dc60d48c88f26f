"""python -m benchmarks.step_time [--json] [--workload NAME]... [--model NAME]"""

import argparse
import json
import platform
from importlib.metadata import version
from statistics import fmean
from typing import Any

import torch

from benchmarks.step_time.compare import compare, scaling
from benchmarks.step_time.workloads import WORKLOADS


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
            "processor": torch.cpu.get_capabilities().get("cpu_name"),
            "threads": torch.get_num_threads(),
            "versions": {name: version(name) for name in ("torch", "transformers", "trl")},
        },
        "workloads": {name: compare(name, options.model) for name in chosen},
    }
    if "shared" in chosen:
        results["scaling"] = scaling("shared", options.model)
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
            f"{theirs['peak_gb']:.1f}; {row['trl_leanest_gb']:.1f} at TRL's leanest)",
            f"workloads.{name}.tree_share {row['tree_share']:.2f}",
            f"workloads.{name}.matmul_share {row['matmul_share']:.2f}",
        ]
    lines += [f"scaling.{key}.ratio {row['ratio']:.2f}" for key, row in results.get("scaling", {}).items()]
    return "\n".join(lines)


if __name__ == "__main__":
    main()
