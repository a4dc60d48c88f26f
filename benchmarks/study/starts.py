"""Models that all the arms of a study begin with. Each is made once, and kept."""

import json
from functools import partial

import filelock

from benchmarks.study.design import OWN_CODE, Settings
from sapwood.config.loader import load_recipe
from sapwood.core.cache import cache_folder
from sapwood.core.digest import digest
from sapwood.core.user_code import source_digest
from sapwood.runtime.lifecycle import open_run
from sapwood.train import train


def tiny_from(recipe: str, settings: Settings, band: tuple[float, float]) -> partial[str]:
    """A `tiny` that was warm-started on other tasks than the study's, or to another success."""
    return partial(_warm_start, recipe, settings, band)


def tiny_trained(recipe: str, settings: Settings) -> partial[str]:
    """A `tiny` that was trained from random weights by this recipe, whatever its success."""
    return partial(_trained, recipe, settings)


def _warm_start(recipe: str, settings: Settings, band: tuple[float, float]) -> str:
    from sapwood.runtime.tiny_cache import tiny_model

    with open_run(load_recipe(recipe, settings)) as run:
        return str(tiny_model(run, band))


def _trained(recipe: str, settings: Settings) -> str:
    untrained = _warm_start(recipe, settings, (0, 1))
    run = cache_folder("studies") / digest(recipe, json.dumps(settings), *map(source_digest, OWN_CODE))
    overrides = {**settings, "model.name": untrained, "checkpoint.every": 10**6}
    with filelock.FileLock(run.with_suffix(".lock")):
        return train(recipe, overrides=overrides, out=run, resume=run.exists()).model
