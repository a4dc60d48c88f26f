"""`sapwood train`, up to where a model loads."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sapwood.config.loader import load_recipe, with_stored_tasks
from sapwood.config.placement import ClusterSettings
from sapwood.config.secrets import without_secrets
from sapwood.config.settings import Recipe
from sapwood.runs.folder import RunFolder
from sapwood.runs.records import Summary
from sapwood.runtime.lifecycle import open_run, prepare_helpers
from sapwood.train.algorithm import checked_algorithms
from sapwood.train.memory import Memory, estimate
from sapwood.train.progress import OnStep
from sapwood.train.provenance import tasks_digest
from sapwood.train.resume import check_folder, check_tasks
from sapwood.train.sources import Outside


def train(
    recipe: str | Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    on_step: OnStep | None = None,
) -> Summary:
    """Train by a built-in recipe or a recipe file, with `overrides` by dotted key.

    Raises `InputError` for what cannot be run, and `RunError` if the run cannot go on.
    """
    return train_loaded(load_recipe(recipe, overrides), Path(recipe).stem, out, resume, on_step)


def train_loaded(
    settings: Recipe,
    name: str,
    out: str | Path | None,
    resume: bool,
    on_step: OnStep | None,
    outside: Outside | None = None,
) -> Summary:
    folder = RunFolder.named(out, name, resume=resume)
    settings = with_stored_tasks(settings, folder.recipe)
    check_folder(folder, settings, resume=resume)
    with folder.locked():
        check_folder(folder, settings, resume=resume)  # another process may have had it until now
        return train_in(folder, settings, on_step, outside)


def train_in(
    folder: RunFolder,
    settings: Recipe,
    on_step: OnStep | None,
    outside: Outside | None = None,
    *,
    same_tasks: bool = True,
) -> Summary:
    """From its last checkpoint on. The caller has claimed the folder, and may have repaired its tasks."""
    started = time.monotonic()
    with open_run(settings, needs_env=not outside) as run:
        algorithms = checked_algorithms(run)
        if same_tasks:
            check_tasks(folder, tasks_digest(run, algorithms))
        if (summary := folder.summary()) and summary.steps == settings.steps:
            return replace(summary, model=str(folder.model), out=str(folder.path))
        prepare_helpers(run)

        from sapwood.train.loop import run_training  # loads torch, so only once the input has passed

        return run_training(run, algorithms, folder, on_step, started, outside)


def dry_run(recipe: str | Path, *, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Load a recipe and its tasks but no model, and return every setting, resolved."""
    settings = load_recipe(recipe, overrides)
    with open_run(settings.model_copy(update={"cluster": ClusterSettings()})) as run:  # it starts no Ray
        checked_algorithms(run)
    return without_secrets(settings).model_dump(mode="json")


def estimate_memory(recipe: str | Path, *, overrides: Mapping[str, Any] | None = None) -> Memory | None:
    """From the model's config.json alone. None for `tiny`, or a model that is not dense and like Llama."""
    return estimate(load_recipe(recipe, overrides))
