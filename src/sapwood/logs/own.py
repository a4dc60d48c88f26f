"""Sapwood's own run folders."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from sapwood.core.errors import InputError
from sapwood.logs.dialects import after_restarts, reading
from sapwood.logs.episodes import read_episodes
from sapwood.logs.lines import opening, records
from sapwood.logs.records import Log, Reading, Rollout
from sapwood.logs.values import number, table, whole
from sapwood.runs.folder import RunFolder

# The rest of a step's metrics are counted anew from its episodes.
_NOT_IN_EPISODES = {"entropy", "kl", "grad_norm", "not_finite", "logprob_gap", "held_out"}
_ROLE_NORM = re.compile(r"role/(.+)/grad_norm")
_OWN_FILES = ("run.json", "recipe.yaml", "episodes")


def is_own(folder: Path) -> bool:
    """Other programs write a run.json too, and a run that has just begun has no episodes."""
    return sum((folder / name).exists() for name in _OWN_FILES) >= 2


def open_run(path: Path, *others: Path) -> Log:
    """A training run, or an evaluation with any `others` of the same tasks in other harnesses."""
    folder, notes = RunFolder(path), Counter[str]()
    folder.remember_secrets()
    if others and any(RunFolder(one).holds_run or not is_own(one) for one in (path, *others)):
        raise InputError("A Sapwood run needs no --with. Only the folders of evaluations can be joined.")
    if not folder.holds_run:
        return Log(
            path, "sapwood", [], partial(_evaluated, [path, *others], notes), notes, recipe=_recipe(folder)
        )
    folder.manifest()
    files = list(folder.step_episodes().values())
    lines = records(folder.metrics, notes) if folder.metrics.exists() else ()
    steps = after_restarts((step, row) for _, row in lines if (step := whole(row.get("step"))) is not None)
    readings = [learner_reading(*line) if files else reading("sapwood", *line) for line in steps.items()]
    ends = {0: "before", max(steps, default=0): "after"} if steps else {0: "before"}
    for step, name in ends.items():
        played = read_episodes(file, notes) if (file := folder.episodes_path(name)).exists() else ()
        if outcomes := _outcomes(played):
            readings.append(Reading(step, {"held_out": fmean(outcomes)}))

    def rollouts() -> Iterator[Rollout]:
        return (rollout for file in files for rollout in read_episodes(file, notes))

    return Log(path, "sapwood", readings, rollouts, notes, recipe=_recipe(folder))


def _outcomes(rollouts: Iterable[Rollout]) -> list[float]:
    """Their successes, or if no reward function gave any, their total rewards."""
    scored = [(rollout.success, rollout.reward) for rollout in rollouts if rollout.reward is not None]
    successes = [success for success, _ in scored if success is not None]
    return successes or [reward for _, reward in scored]


def _evaluated(paths: Sequence[Path], notes: Counter[str]) -> Iterator[Rollout]:
    for path in paths:
        folder, prefix = RunFolder(path), f"{path}: " * (len(paths) > 1)
        others = [(prefix + name, file) for name, file in folder.harness_episodes().items()]
        own = str(path) if prefix else "of the recipe" * bool(others)
        files = filter(Path.exists, map(folder.episodes_path, ("model", "model-unfinished")))
        for harness, file in [*((own, file) for file in files), *others]:
            for rollout in read_episodes(file, notes):
                rollout.harness, rollout.place = harness, prefix + rollout.place
                rollout.group = f"{harness} {rollout.group}".lstrip()
                yield rollout


def learner_reading(step: int, metrics: Mapping[str, Any]) -> Reading:
    signals = reading("sapwood", step, metrics).signals
    norms = {
        match[1]: norm
        for key, value in metrics.items()
        if (match := _ROLE_NORM.fullmatch(key)) and (norm := number(value)) is not None
    }
    return Reading(
        step, {name: value for name, value in signals.items() if name in _NOT_IN_EPISODES}, {}, norms
    )


def _recipe(folder: RunFolder) -> dict[str, Any]:
    try:
        sections = table(yaml.safe_load(opening(folder.recipe, 1_000_000)))
    except (yaml.YAMLError, RecursionError, ValueError):
        return {}
    return {
        f"{name}.{key}": value for name, section in sections.items() for key, value in table(section).items()
    }
