"""The public entry points."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sapwood.recipes.loading import load_recipe
from sapwood.runs.folder import RunFolder, default_folder, without_secrets
from sapwood.runs.records import Summary
from sapwood.train.progress import OnStep
from sapwood.train.resume import check_folder, check_tasks
from sapwood.train.stage import open_stage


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
    started = time.monotonic()
    settings = load_recipe(recipe, overrides)
    folder = RunFolder(Path(out or default_folder(Path(recipe).stem, resume=resume)).expanduser().resolve())
    check_folder(folder, settings, resume=resume)
    with folder.claimed(), open_stage(settings) as stage:
        check_folder(folder, settings, resume=resume)  # another process may have had it until now
        check_tasks(folder, stage.tasks.digest())
        if (summary := folder.summary()) and summary.steps == settings.steps:
            return replace(summary, model=str(folder.model), out=str(folder.path))

        from sapwood.train.loop import run  # loads torch, so only once the input has passed

        return run(stage, folder, on_step, started)


def check_recipe(recipe: str | Path, *, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Check a recipe and its environment without loading a model, and return every setting, resolved."""
    settings = load_recipe(recipe, overrides)
    with open_stage(settings):
        return without_secrets(settings).model_dump(mode="json")
