"""`sapwood train`, up to where a model loads. All that can be refused without one is refused here."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sapwood.config.base import replace_keys
from sapwood.config.loader import RecipeSource, load_recipe, recipe_name, with_stored_tasks_version
from sapwood.config.placement import ClusterSettings
from sapwood.config.secrets import without_secrets
from sapwood.config.settings import Recipe
from sapwood.runs.folder import RunFolder
from sapwood.runs.records import Summary
from sapwood.runtime.lifecycle import open_run, prepare_helpers
from sapwood.train.memory import Memory, estimate
from sapwood.train.notebook import shown_in_notebook
from sapwood.train.preflight import check_environments, check_recipe
from sapwood.train.progress import OnStep
from sapwood.train.provenance import tasks_digest
from sapwood.train.resume import check_folder, check_tasks, warn_if_result_is_of_other_code
from sapwood.train.sources import ExternalRollouts

if TYPE_CHECKING:
    from sapwood.train.callbacks import MakeCallbacks


def train(
    recipe: RecipeSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    on_step: OnStep | None = None,
) -> Summary:
    """Train by a recipe, with `overrides` by dotted key. It is a built-in name, a file, a dict or a `Recipe`.

    Raises `InputError` for what cannot be run, and `RunError` if the run cannot go on.
    """
    loaded = load_recipe(recipe, overrides)
    with shown_in_notebook(on_step, loaded.steps) as on_each_step:
        return train_loaded(loaded, recipe_name(recipe), out, resume, on_each_step)


def train_loaded(
    recipe: Recipe,
    name: str,
    out: str | Path | None,
    resume: bool,
    on_step: OnStep | None,
    external: ExternalRollouts | None = None,
) -> Summary:
    """Lock the run's folder, and train in it. Without `out`, the folder is named after `name`."""
    folder = RunFolder.named(out, name, resume=resume)
    recipe = with_stored_tasks_version(recipe, folder.recipe)
    check_folder(folder, recipe, resume=resume)
    with folder.locked():
        check_folder(folder, recipe, resume=resume)  # another process may have had it until now
        return train_in(folder, recipe, on_step, external)


def train_in(
    folder: RunFolder,
    recipe: Recipe,
    on_step: OnStep | None,
    external: ExternalRollouts | None = None,
    *,
    same_tasks: bool = True,
    make_callbacks: "MakeCallbacks | None" = None,
) -> Summary:
    """Train in a folder that the caller has locked. After a repair of the tasks, `same_tasks` is off."""
    started = time.monotonic()
    methods = check_recipe(recipe)
    with open_run(recipe, needs_env=not external, commits=folder.commits()) as run:
        check_environments(methods, run)
        if same_tasks:
            check_tasks(folder, tasks_digest(run, methods))
        summary = folder.summary()
        if summary and summary.steps == recipe.steps:
            warn_if_result_is_of_other_code(folder, run)
            return folder.located(summary)
        prepare_helpers(run)

        from sapwood.train.run import run_training  # loads torch, so only once the input has passed

        return run_training(run, methods, folder, on_step, external, started, make_callbacks)


def dry_run(recipe: RecipeSource, *, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Load and check a recipe and its tasks but no model, and return every setting, resolved."""
    loaded = load_recipe(recipe, overrides)
    without_ray = replace_keys(loaded, {"cluster": ClusterSettings()})
    methods = check_recipe(without_ray)
    with open_run(without_ray) as run:
        check_environments(methods, run)
    return without_secrets(loaded).model_dump(mode="json")


def estimate_memory(recipe: RecipeSource, *, overrides: Mapping[str, Any] | None = None) -> Memory | None:
    """Estimate a run's memory from the model's config.json, without loading its weights.

    Returns None for `tiny`, or if the configuration cannot be had.
    """
    return estimate(load_recipe(recipe, overrides))
