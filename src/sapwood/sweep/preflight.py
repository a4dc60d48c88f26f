"""Checks every cell as `train --dry-run` would, and chooses the split that the cells are compared on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sapwood.config.base import replace_keys
from sapwood.config.objects.files import INCOMPLETE, paths_in
from sapwood.config.placement import ClusterSettings
from sapwood.config.settings import Recipe
from sapwood.core.errors import InputError
from sapwood.runtime.context import RunContext
from sapwood.runtime.lifecycle import open_run
from sapwood.sweep.grid import CellRecipe, naming_the_cell
from sapwood.train.preflight import check_environments, check_recipe
from sapwood.train.provenance import tasks_digest


@dataclass(frozen=True)
class CheckedCell(CellRecipe):
    """A cell that can run. Its recipe names the split that the sweep scores on."""

    tasks_digest: str


def check_cells(cells: Sequence[CellRecipe], *, jobs: int, on_ray: bool) -> list[CheckedCell]:
    checked = []
    for cell in cells:
        with naming_the_cell(cell.settings):
            _check_placement(cell.recipe, jobs, on_ray)
            checked.append(_checked(cell))
    splits = sorted({cell.recipe.eval.split for cell in checked})
    if len(splits) > 1:
        raise InputError(
            f"The cells would be scored on different splits: {' and '.join(splits)}. "
            "Set eval.split to one that all of them have."
        )
    return checked


def _check_placement(recipe: Recipe, jobs: int, on_ray: bool) -> None:
    if on_ray and recipe.cluster.uses_ray:
        raise InputError(
            "--ray gives each run one node, and [cluster] spreads a run over Ray. Leave one of them out."
        )
    if recipe.sampler.urls and jobs > 1:
        raise InputError(
            "Runs that train at once would overwrite each other's weights in sampler.server. Set --jobs 1."
        )


def _checked(cell: CellRecipe) -> CheckedCell:
    for path in paths_in(cell.recipe.model_dump(mode="json")):
        if path in INCOMPLETE:
            raise InputError(
                f"Each run has its own process, and {INCOMPLETE[path]}. Move that code to a file."
            )
    if not cell.recipe.eval.tasks:
        raise InputError("A sweep compares scores on held-out tasks. Set eval.tasks to 1 or more.")
    without_ray = replace_keys(cell.recipe, {"cluster": ClusterSettings()})
    methods = check_recipe(without_ray)
    with open_run(without_ray) as run:
        split = {"eval.split": _split_to_compare_on(run)}
        check_environments(methods, replace(run, recipe=replace_keys(without_ray, split)))
        return CheckedCell(cell.settings, replace_keys(cell.recipe, split), tasks_digest(run, methods))


def _split_to_compare_on(run: RunContext) -> str:
    """Keep the test split for the winner, unless the recipe names a split or the tasks have no other."""
    if "split" not in run.recipe.eval.model_fields_set:
        for split in ("validation", "dev"):
            if all(env.tasks.split(split) for env in run.envs):
                return split
    return run.recipe.eval.split
