"""Tuning a study's arms and then running them, with each run saved as it ends."""

import json
import logging
import multiprocessing
import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import cloudpickle
from pydantic import TypeAdapter

from benchmarks.floors import floors
from benchmarks.study.arms import frozen, trained
from benchmarks.study.design import OWN_CODE, TASKS, TUNING_SEEDS, Results, Run, Settings, Study
from sapwood.config.algorithm_table import changed_keys
from sapwood.config.loader import load_recipe
from sapwood.config.settings import Recipe
from sapwood.core.digest import digest
from sapwood.core.user_code import source_digest
from sapwood.runs import atomic

_RESULTS = TypeAdapter(Results)


@dataclass(frozen=True)
class Job:
    study: Study
    arm: str
    seed: int
    tuned: Settings

    @property
    def settings(self) -> Settings:
        split = {"eval.split": "dev"} if self.seed in TUNING_SEEDS else {}
        return {**self.study.settings, **self.study.arms[self.arm], **self.tuned, **split, "seed": self.seed}

    @property
    def digest(self) -> str:
        """Of the recipe as it resolves, the starting model's making, and any task of the studies' own."""
        settings = dict(self.settings)
        teacher = self.study.teachers.get(self.arm)
        if teacher:
            settings["algorithm.teacher"] = json.dumps(teacher.args)  # its folder differs between machines
        recipe = _without_defaults(load_recipe(self.study.recipe, settings))
        made_of = json.dumps([recipe, self.study.start and self.study.start.args], sort_keys=True)
        own = next((source_digest(file) for file in OWN_CODE if file.name in made_of), None)
        rival = self.study.rivals.get(self.arm)
        if rival:
            own = rival.__name__
        return digest(made_of.replace(json.dumps(f"{TASKS.parent}{os.sep}")[1:-1], ""), own)


def _without_defaults(recipe: Recipe) -> dict[str, Any]:
    """So that a new key, which has its default, does not make every stored run obsolete."""
    values = recipe.model_dump(exclude_defaults=True, exclude={"algorithm"})
    algorithm = changed_keys(recipe.algorithm)
    return values | {"algorithm": algorithm} if algorithm else values


def load(path: Path) -> Results:
    return _RESULTS.validate_json(path.read_bytes()) if path.exists() else Results()


def complete(study: Study, path: Path, workers: int, arms: Collection[str]) -> Results:
    results = load(path)
    results.floors = {} if study.headline else floors(load_recipe(study.recipe, study.settings))

    def save() -> None:
        atomic.write_text(path, _RESULTS.dump_json(results).decode() + "\n")

    def fill(runs: list[Run], jobs: Sequence[Job], arms: Collection[str]) -> None:
        wanted = {job.digest for job in jobs}
        runs[:] = [run for run in runs if run.digest in wanted]
        have = {run.digest for run in runs}
        for run in _each([job for job in jobs if job.arm in arms and job.digest not in have], workers):
            runs[:] = sorted([*runs, run], key=lambda run: (list(study.arms).index(run.arm), run.seed))
            save()
            print(
                f"{run.arm}, seed {run.seed} {run.tuned or ''}: {run.before:.2f} to {run.after:.2f}",
                flush=True,
            )

    fill(
        results.tuning,
        [Job(study, a, s, tuned) for tuned in study.grid for s in TUNING_SEEDS for a in study.arms],
        study.arms,
    )
    best = {arm: _best(study, arm, results.tuning) for arm in study.arms}
    fill(results.runs, [Job(study, arm, seed, best[arm]) for seed in study.seeds for arm in study.arms], arms)
    save()
    return results


def _best(study: Study, arm: str, tuning: Sequence[Run]) -> Settings:
    def success(tuned: Settings) -> float:
        return fmean(run.after for run in tuning if (run.arm, run.tuned) == (arm, tuned))

    pick = min if study.headline and study.headline.lower_is_better else max
    return pick(study.grid, key=success, default={})


def _each(jobs: Sequence[Job], workers: int) -> Iterator[Run]:
    if workers == 1 or not jobs:
        yield from map(_run, jobs)
        return
    os.environ["OMP_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        # A study's measures are closures, which the pool's own pickle cannot send.
        yield from pool.imap_unordered(_run_pickled, map(cloudpickle.dumps, jobs))


def _run_pickled(job: bytes) -> Run:
    return _run(cloudpickle.loads(job))


def _run(job: Job) -> Run:
    logging.getLogger("sapwood").setLevel(logging.ERROR)
    study = job.study
    settings = {**job.settings, "checkpoint.every": 10**6}
    if study.start:
        settings["model.name"] = study.start()
    if job.arm in study.teachers:
        settings["algorithm.teacher"] = study.teachers[job.arm]()
    with tempfile.TemporaryDirectory() as out:  # which takes the weights with it
        folder = Path(out)
        outcome = (
            frozen(study, job.arm, settings, folder) if study.frozen else trained(study, settings, folder)
        )
    measures = {name: measure(outcome.held_out) for name, measure in study.measures.items()}
    if study.searches:
        measures["Changed"] = bool(outcome.changes)
    measures |= {name: total(outcome.steps) for name, total in study.totals.items()} | outcome.measures

    def curve(key: str) -> list[float | None]:
        values = [step.get(key) for step in outcome.steps]
        return [None if value is None else round(value, 3) for value in values]

    return Run(
        *(job.arm, job.seed, dict(job.tuned), job.digest, outcome.before, outcome.after),
        measures={name: round(value, 4) for name, value in measures.items()},
        curves={key: curve(key) for key in study.curves.values()},
        episodes=outcome.episodes,
        tokens=round(sum(filter(None, curve("tokens/sampled")))),
        changes=dict(outcome.changes),
    )
