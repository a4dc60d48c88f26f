"""Run every built-in recipe for a step, on its own model, and write the times that `sapwood list` shows.

    python -m benchmarks.recipes [NAME ...] [--workers N]

Each runs in a process of its own, with one thread. It exits with 1 if any fails.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from sapwood.config.files import read_recipe
from sapwood.config.listings import TIMINGS, Listing, Timing, listings, timings
from sapwood.config.loader import load_recipe

# A whole step of these takes minutes on a core.
LONG = {
    *("booking", "code", "echoverse", "faraday", "mail", "math", "payments"),
    *("search", "sql", "support", "t1", "terminal", "textworld"),
}
EPISODES = 4
TURNS = 4
MANY_TURNS = 10
SHOWN_ERROR_CHARACTERS = 2000
SEARCH = {
    "evolve.rounds": 1,
    "evolve.candidates": 1,
    "evolve.pairs": 2,
    "evolve.tasks": 2,
    "evolve.ranking_tasks": 2,
    "harness.max_turns": TURNS,
}
# These decline to search where too few tasks are ever solved.
REWARDED = {"evolve.tasks": 16, "evolve.ranking_tasks": 40, "harness.max_turns": 8}
LARGER_SEARCHES = {
    "evo-bench": REWARDED | {"bench.tasks": 80, "bench.keep": 1.0, "bench.harnesses": 4, "bench.repeats": 2},
    "hsi": REWARDED,
}
# A recipe for GPUs runs with these in the place of its own model and sizes.
STAND_IN = {
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "model.dtype": "float32",
    "harness.max_context_tokens": 2048,
    "harness.max_turn_tokens": 8,
    "harness.max_turns": 2,
    "algorithm.tasks_per_step": 1,
    "algorithm.group_size": 2,
    "rollout.cache_gb": 0.5,
}


@dataclass(frozen=True)
class SmokeRun:
    """The settings that cut a recipe down to a short run."""

    settings: dict[str, Any]
    timed_work: str | None  # what its time is of; None if that would say nothing about the recipe


def smoke_run_of(listing: Listing) -> SmokeRun:
    recipe = load_recipe(listing.name)
    settings: dict[str, Any] = {"eval.tasks": 1}
    if listing.steps:  # one step of each stage, and one after them
        settings |= {f"stages.{number}.steps": 1 for number in range(len(recipe.stages))}
        settings["steps"] = len(recipe.stages) + 1

    if listing.gpus:
        settings |= STAND_IN
        if listing.gpus > 1:
            settings |= {"cluster.learners": 2, "cluster.samplers": 1}
        return SmokeRun(settings, None)

    if listing.command == "evolve":
        settings |= SEARCH | LARGER_SEARCHES.get(listing.name, {})
        if listing.steps:
            settings |= {"algorithm.tasks_per_step": 1, "algorithm.group_size": 2, "evolve.steps": 1}
        return SmokeRun(settings, "the least search")

    if listing.name not in LONG:
        return SmokeRun(settings, "a step")
    group_size = 1 if recipe.algorithm.group_size == 1 else EPISODES
    settings |= {"algorithm.tasks_per_step": EPISODES // group_size, "algorithm.group_size": group_size}
    if recipe.harness.max_turns > MANY_TURNS:
        return SmokeRun(settings | {"harness.max_turns": TURNS}, f"{EPISODES} episodes of {TURNS} turns")
    return SmokeRun(settings, f"a step of {EPISODES} episodes")


def time_recipe(listing: Listing) -> Timing | None:
    """Run a recipe's command. Raises `CalledProcessError` if it fails."""
    smoke_run = smoke_run_of(listing)
    flags = [f"--set={key}={json.dumps(value)}" for key, value in smoke_run.settings.items()]
    started = time.perf_counter()
    values = read_recipe(listing.name)
    if listing.gpus:  # the stand-in's template has none
        values["harness"].pop("template_options", None)
    with tempfile.TemporaryDirectory() as folder:
        recipe = Path(folder, f"{listing.name}.yaml")
        recipe.write_text(yaml.safe_dump(values))
        out = Path(folder, "out")
        subprocess.run(
            [sys.executable, "-m", "sapwood", listing.command, recipe, "--out", out, *flags],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            check=True,
        )
        seconds = time.perf_counter() - started
        if listing.command == "train":
            last_step = (out / "metrics.jsonl").read_text().splitlines()[-1]
            seconds = json.loads(last_step)["time/step"]
    return Timing(round(seconds, 1), smoke_run.timed_work) if smoke_run.timed_work else None


def save_timing(name: str, timing: Timing) -> None:
    by_recipe = timings() | {name: timing}
    records = {recipe: asdict(by_recipe[recipe]) for recipe in sorted(by_recipe)}
    Path(str(TIMINGS)).write_text(json.dumps(records, indent=1) + "\n")


def main() -> int:
    known = {listing.name: listing for listing in listings()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    unknown = set(arguments.names) - known.keys()
    if unknown:
        parser.error(f"there is no recipe {min(unknown)}")

    exit_code = 0
    with ThreadPoolExecutor(arguments.workers) as pool:
        names = {pool.submit(time_recipe, known[name]): name for name in arguments.names or known}
        for future in as_completed(names):
            name = names[future]
            try:
                timing = future.result()
            except subprocess.CalledProcessError as error:
                exit_code = 1
                print(f"{name} failed:\n{error.stderr[-SHOWN_ERROR_CHARACTERS:]}", flush=True)
                continue
            print(name, timing or "ran, with a small model in the place of its own", flush=True)
            if timing:
                save_timing(name, timing)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
