"""What must be the same when an evolution is resumed."""

from sapwood.chat.response_cache import CALLS_FILE
from sapwood.config.evolve import EvolveSettings
from sapwood.config.loader import load_recipe
from sapwood.config.settings import Recipe
from sapwood.core.errors import InputError
from sapwood.evolve.bench.benchmark import SURVEY_FILE
from sapwood.evolve.worlds.scenario import DRAFT_FILE
from sapwood.runs import archive
from sapwood.runs.folder import RunFolder
from sapwood.train.resume import MAY_CHANGE, first_difference, not_resumed, run_otherwise

# Any of these may be the first that an evolution writes.
_EVOLUTION_FILES = (archive.NAME, CALLS_FILE, SURVEY_FILE, DRAFT_FILE)
_FIXED_KEYS = ("frozen", "every", "ranking_tasks", "scenario")


def check_evolution_folder(folder: RunFolder, recipe: Recipe, *, resume: bool) -> None:
    """Raise `InputError` unless the folder is free, or holds an evolution that this recipe may resume."""
    if folder.is_free:
        return
    holds_evolution = any((folder.path / name).exists() for name in _EVOLUTION_FILES)
    if folder.holds_run or not holds_evolution:
        raise InputError(f"{folder.path} is not empty and holds no evolution. Choose another --out.")
    if not resume:
        raise not_resumed(folder, "an evolution")
    if not folder.recipe.exists():  # it was killed between its first two files
        return

    stored = load_recipe(folder.recipe)
    difference = _evolve_difference(stored.evolve, recipe.evolve)
    difference = difference or first_difference(stored, recipe, MAY_CHANGE - {"steps"})
    if difference:
        raise run_otherwise(folder, difference, "evolve")


def _evolve_difference(stored: EvolveSettings, new: EvolveSettings) -> str | None:
    """Describe a key of `[evolve]` that has changed and may not."""
    if bool(stored.parents) != bool(new.parents):
        return f"evolve.parents={stored.parents}, not {new.parents}"
    # A frozen model has a single round of repairs, so new patches would never be tried.
    keys = (*_FIXED_KEYS, "patches") if new.frozen else _FIXED_KEYS
    changed = [key for key in keys if getattr(stored, key) != getattr(new, key)]
    if not changed:
        return None
    key = changed[-1]
    return f"evolve.{key}={getattr(stored, key)}, not {getattr(new, key)}"
