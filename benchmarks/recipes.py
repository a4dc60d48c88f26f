"""Runs every built-in recipe for a step, on its own model, and writes the times that `sapwood list` shows.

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
EPISODES, TURNS = 4, 4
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
ROOMIER = {
    "evo-bench": REWARDED | {"bench.tasks": 80, "bench.keep": 1.0, "bench.harnesses": 4, "bench.repeats": 2},
    "hsi": REWARDED,
}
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
class Trial:
    settings: dict[str, Any]
    of: str | None  # what its time is of; None if that would say nothing about the recipe


def trial_of(listing: Listing) -> Trial:
    recipe = load_recipe(listing.name)
    settings: dict[str, Any] = {"eval.tasks": 1}
    if listing.steps:
        settings |= {f"stages.{number}.steps": 1 for number in range(len(recipe.stages))}
        settings["steps"] = len(recipe.stages) + 1
    if listing.gpus:
        spread = {"cluster.learners": 2, "cluster.samplers": 1} if listing.gpus > 1 else {}
        return Trial(settings | STAND_IN | spread, None)
    if listing.command == "evolve":
        small = {"algorithm.tasks_per_step": 1, "algorithm.group_size": 2, "evolve.steps": 1}
        search = SEARCH | ROOMIER.get(listing.name, {}) | (small if listing.steps else {})
        return Trial(settings | search, "the least search")
    if listing.name in LONG:
        tasks, size = (EPISODES, 1) if recipe.algorithm.group_size == 1 else (1, EPISODES)
        settings |= {"algorithm.tasks_per_step": tasks, "algorithm.group_size": size}
        if recipe.harness.max_turns > 10:
            return Trial(settings | {"harness.max_turns": TURNS}, f"{EPISODES} episodes of {TURNS} turns")
        return Trial(settings, f"a step of {EPISODES} episodes")
    return Trial(settings, "a step")


def run(listing: Listing) -> Timing | None:
    trial, began = trial_of(listing), time.perf_counter()
    flags = [f"--set={key}={json.dumps(value)}" for key, value in trial.settings.items()]
    with tempfile.TemporaryDirectory() as folder:
        out, values = Path(folder, "out"), read_recipe(listing.name)
        if listing.gpus:  # the stand-in's template has none
            values["harness"].pop("template_options", None)
        (recipe := Path(folder, f"{listing.name}.yaml")).write_text(yaml.safe_dump(values))
        subprocess.run(
            [sys.executable, "-m", "sapwood", listing.command, recipe, "--out", out, *flags],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            check=True,
        )
        seconds = time.perf_counter() - began
        if listing.command == "train":
            seconds = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["time/step"]
    return Timing(round(seconds, 1), trial.of) if trial.of else None


def main() -> int:
    known = {listing.name: listing for listing in listings()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - known.keys():
        parser.error(f"there is no recipe {min(unknown)}")
    failed = False
    with ThreadPoolExecutor(arguments.workers) as pool:
        running = {pool.submit(run, known[name]): name for name in arguments.names or known}
        for future in as_completed(running):
            name = running[future]
            if isinstance(error := future.exception(), subprocess.CalledProcessError):
                failed = True
                print(f"{name} failed:\n{error.stderr[-2000:]}", flush=True)
                continue
            print(
                name,
                (timing := future.result()) or "ran, with a small model in the place of its own",
                flush=True,
            )
            kept = sorted((timings() | ({name: timing} if timing else {})).items())
            Path(str(TIMINGS)).write_text(json.dumps({n: asdict(one) for n, one in kept}, indent=1) + "\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
