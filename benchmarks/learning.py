"""python -m benchmarks.learning RECIPE: held-out success in three seeds, against policies that do not read.

It writes benchmarks/results/RECIPE.json and RECIPE.svg, and skips the seeds that the first already has.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.floors import floors
from sapwood.config.loader import load_recipe
from sapwood.train import StepReport, train

RESULTS = Path(__file__).with_name("results")
SEEDS = (0, 1, 2)
POINTS = 4  # of a held-out curve, after its start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    recipe = parser.parse_args().recipe
    path = RESULTS / f"{recipe}.json"
    results = (
        json.loads(path.read_text())
        if path.exists()
        else {"baselines": floors(load_recipe(recipe)), "runs": []}
    )
    for seed in SEEDS[len(results["runs"]) :]:
        results["runs"].append(run(recipe, seed, max(results["baselines"].values())))
        path.write_text(json.dumps(results) + "\n")
    plot(results, path.with_suffix(".svg"))


def run(recipe: str, seed: int, floor: float) -> dict[str, Any]:
    reports: list[StepReport] = []
    overrides = {"seed": seed, "eval.every": load_recipe(recipe).steps // POINTS}
    with tempfile.TemporaryDirectory() as out:
        summary = train(recipe, overrides=overrides, out=out, on_step=reports.append)
    before, after = summary.before.success or 0.0, summary.after.success or 0.0
    tracked = [(r.step, r.metrics["eval/success"]) for r in reports if "eval/success" in r.metrics]
    return {
        "seed": seed,
        "seconds": round(summary.seconds),
        "before": before,
        "after": after,
        "interval": summary.after.interval,
        "gain": after - max(before, floor),
        "held_out": [(0, before), *tracked],
        "training": [(report.step, report.metrics["channel/success"]) for report in reports],
    }


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams["svg.fonttype"] = "none"
    figure, (training, held_out) = pyplot.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
    for one in results["runs"]:
        training.plot(*zip(*one["training"], strict=True), linewidth=1)
        held_out.plot(*zip(*one["held_out"], strict=True), marker="o", label=f"seed {one['seed']}")
    for (name, level), style in zip(results["baselines"].items(), ("--", ":"), strict=True):
        held_out.axhline(level, color="grey", linestyle=style, label=name)
    training.set(title="Training tasks, sampled", xlabel="step", ylabel="success", ylim=(0, 1.02))
    held_out.set(title="Held-out tasks, greedy", xlabel="step")
    held_out.legend(fontsize="small")
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main()
