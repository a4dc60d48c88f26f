"""python -m benchmarks.step_time.gpu: whole steps on the tree, on flat rows and in TRL, on one GPU."""

import argparse
import json
from statistics import fmean
from typing import Any

import torch

from benchmarks.step_time.compare import measure, tune_trl
from benchmarks.step_time.sapwood_arm import run_sapwood
from benchmarks.step_time.trl_arm import TrlSettings, run_trl
from benchmarks.step_time.workloads import WORKLOADS

LAYOUTS = {"tree": "auto", "tree in dense blocks": "blocks", "flat": "flat"}


def compare(name: str, model: str | None, device: str, scale: int) -> dict[str, Any]:
    workload = WORKLOADS[name]
    rows = {}
    for label, layout in LAYOUTS.items():
        recipe = workload.recipe(model, scale, {"model.device": device, "model.layout": layout})
        ours = measure(f"{name}: {label}", run_sapwood, recipe, workload.steps, False)
        rows[label] = {"step_seconds": ours.total("time/step") / workload.steps, "peak_gb": ours.peak_gb}
    dtype = "bfloat16" if device == "cuda" else "float32"
    tuning = tune_trl(recipe, dtype, ours.first_episodes)
    settings = TrlSettings(min(tuning, key=tuning.__getitem__), dtype)
    theirs = measure(f"{name}: {settings}", run_trl, recipe, settings, ours.first_episodes, workload.steps)
    rows["trl"] = {"step_seconds": fmean(theirs.step_seconds), "peak_gb": theirs.peak_gb}
    fastest = rows["tree"]["step_seconds"]
    return {label: row | {"times_the_tree": row["step_seconds"] / fastest} for label, row in rows.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    parser.add_argument("--model", help="a Hugging Face id or a folder; default: quickstart's")
    parser.add_argument("--scale", type=int, default=4, help="of the batch, against the CPU's benchmark")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. Pass --device cpu to try the command without one.")
    chosen = options.workload or WORKLOADS
    results = {name: compare(name, options.model, options.device, options.scale) for name in chosen}
    device = torch.cuda.get_device_name() if options.device == "cuda" else "cpu"
    print(json.dumps({"device": device, "workloads": results}, indent=2))


if __name__ == "__main__":
    main()
