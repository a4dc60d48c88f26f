"""Training and scoring, each in a process of its own. The results are saved after every run."""

import json
import os
import platform
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.real_job.evaluator import score
from benchmarks.real_job.job import Job, Training
from benchmarks.real_job.replay import replay
from benchmarks.real_job.sapwood_arm import train_sapwood
from benchmarks.real_job.trl_arm import train_trl
from benchmarks.step_time.isolated import run_isolated

RESULTS = Path(__file__).parents[1] / "results" / "real-job.json"
TIMED_STEPS = 3
REPLAYED_STEPS = 4


def load() -> dict[str, Any]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {"runs": {"trl": {}, "sapwood": {}}}


def run_missing(job: Job, arms: Sequence[str], seeds: Sequence[int]) -> None:
    for arm in arms:
        for seed in seeds:
            if str(seed) not in load()["runs"][arm]:
                run = _run(replace(job, seed=seed), arm)
                results = load()
                results["runs"][arm][str(seed)] = run
                _save(results)
    if "before" not in load():
        before = _score(job, job.recipe.model.name)
        _save(load() | {"before": before})


def time_steps(job: Job) -> None:
    """Time the first steps of each trainer, one after the other."""
    job = replace(job, steps=TIMED_STEPS)
    with tempfile.TemporaryDirectory() as scratch:
        ours = train_sapwood(job, Path(scratch, "sapwood"), evaluates=False)
        theirs = _train_trl(job, Path(scratch, "trl"))
    seconds = {"sapwood": ours.step_seconds, "trl": theirs.step_seconds}
    _save(load() | {"timing": {"step_seconds": seconds, "machine": _machine()}})


def replay_steps(job: Job) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        distance = replay(replace(job, steps=REPLAYED_STEPS), Path(scratch))
    _save(load() | {"replay": {"steps": REPLAYED_STEPS, "relative_distance": distance}})


def _run(job: Job, arm: str) -> dict[str, Any]:
    train = {"sapwood": train_sapwood, "trl": _train_trl}[arm]
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        started = time.perf_counter()
        cpu_started = _cpu_seconds_of_children()
        training = train(job, out)
        return asdict(training) | {
            "wall_seconds": time.perf_counter() - started,
            "cpu_seconds": _cpu_seconds_of_children() - cpu_started,
            "machine": _machine(),
            "after": _score(job, str(out / "model")),
        }


def _train_trl(job: Job, out: Path) -> Training:
    training = run_isolated(train_trl, job, out)
    assert training, "TRL ran out of memory"
    return training


def _score(job: Job, weights: str) -> dict[str, Any]:
    scores = run_isolated(score, job, weights)
    assert scores, "the evaluator ran out of memory"
    return asdict(scores)


def _cpu_seconds_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _machine() -> dict[str, Any]:
    return {
        "platform": f"{platform.system()} {platform.machine()}",
        "processor": torch.cpu.get_capabilities().get("cpu_name"),
        "threads": torch.get_num_threads(),
        "load": round(os.getloadavg()[1], 1),  # over the last five minutes
        "versions": {name: version(name) for name in ("torch", "transformers", "trl")},
    }


def _save(results: dict[str, Any]) -> None:
    unfinished = RESULTS.with_suffix(".tmp")
    unfinished.write_text(json.dumps(results) + "\n")
    unfinished.replace(RESULTS)
