"""What must be the same when an evolution is taken up again."""

from sapwood.chat.response_cache import CALLS_FILE
from sapwood.config.loader import load_recipe
from sapwood.config.settings import Recipe
from sapwood.core.errors import InputError
from sapwood.evolve.bench.benchmark import SURVEY
from sapwood.evolve.worlds.scenario import DRAFT
from sapwood.runs.archive import NAME
from sapwood.runs.folder import RunFolder
from sapwood.train.resume import MAY_CHANGE, first_difference, not_resumed, run_otherwise


def check_evolution(folder: RunFolder, recipe: Recipe, *, resume: bool) -> None:
    if folder.is_free:
        return
    if folder.holds_run or not any(
        (folder.path / name).exists() for name in (NAME, CALLS_FILE, SURVEY, DRAFT)
    ):
        raise InputError(f"{folder.path} is not empty and holds no evolution. Choose another --out.")
    if not resume:
        raise not_resumed(folder, "an evolution")
    if not folder.recipe.exists():  # killed between its first two files
        return
    stored = load_recipe(folder.recipe)
    difference = first_difference(stored, recipe, MAY_CHANGE - {"steps"})
    for key in ("frozen", "every", "ranking_tasks", "scenario", *["patches"] * recipe.evolve.frozen):
        if (was := getattr(stored.evolve, key)) != (now := getattr(recipe.evolve, key)):
            difference = f"evolve.{key}={was}, not {now}"
    if bool(stored.evolve.parents) != bool(recipe.evolve.parents):
        difference = f"evolve.parents={stored.evolve.parents}, not {recipe.evolve.parents}"
    if difference:
        raise run_otherwise(folder, difference, "evolve")
