"""Sapwood's side: the example's one command."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.real_job.job import RECIPE, Job, Training, prompts_digest, reward_functions


def train_sapwood(job: Job, out: Path, *, evaluates: bool = True) -> Training:
    """Run `sapwood train` on the job. The weights go to `out/model`."""
    settings = {
        "env.tasks": job.train_file,
        "env.test_tasks": job.test_file,
        "env.splits": _write_splits(job, out.with_name("splits.json")),
        "seed": job.seed,
        "steps": job.steps,
        "model.device": "cpu",
        "model.dtype": "float32",  # as TRL's, so that the two updates can be compared
    }
    if not evaluates:
        settings["eval.tasks"] = 0
    command = [sys.executable, "-m", "sapwood", "train", str(RECIPE), "--out", str(out)]
    for key, value in settings.items():
        command += ["--set", f"{key}={value}"]
    subprocess.run(command, check=True, stdout=sys.stderr)

    steps = _lines(out / "metrics.jsonl")
    rewards = {name: [line[f"rewards/{name}/mean"] for line in steps] for name in reward_functions()}
    prompts = [prompts_digest(turn["added_ids"] for turn in turns) for turns in sampled_turns(out)]
    return Training(rewards, [line["time/step"] for line in steps], prompts)


def sampled_turns(out: Path) -> list[list[dict[str, Any]]]:
    """Return, for each step, the one turn of each episode, group by group."""
    steps = [_lines(path) for path in sorted(out.glob("episodes/step-*.jsonl"))]
    by_group = [sorted(episodes, key=lambda episode: episode["group_id"]) for episodes in steps]
    return [[episode["turns"][0] for episode in episodes] for episodes in by_group]


def _write_splits(job: Job, path: Path) -> Path:
    """Left alone, Sapwood would keep some training questions for validation, which TRL does not."""
    ids = {
        "train": [task.id for task in job.training_tasks()],
        "test": [task.id for task in job.held_out_tasks()],
    }
    path.write_text(json.dumps({"format": 1, "ids": ids}))
    return path


def _lines(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]
