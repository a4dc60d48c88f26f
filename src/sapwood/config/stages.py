"""A run as a chain of stages, each with a method of its own and all on the same weights."""

import math
from dataclasses import dataclass

from sapwood.config.algorithm_table import with_preset
from sapwood.config.overrides import change_method
from sapwood.config.registry import preset_stages
from sapwood.config.settings import Recipe, StageSettings
from sapwood.core.errors import InputError


@dataclass(frozen=True)
class Stage:
    """A range of steps, and the recipe that holds during them."""

    index: int
    steps: range
    recipe: Recipe


def stages_of(recipe: Recipe) -> list[Stage]:
    """Return the listed stages, and a last one for the steps that remain. A stage may have no steps."""
    listed = recipe.stages or list(map(StageSettings.model_validate, preset_stages(recipe.algorithm.name)))
    stages = []
    start = 1
    planned = 0.0  # shares are added up before they are rounded, so that no step is lost to rounding
    for index, stage in enumerate(listed):
        is_count = isinstance(stage.steps, int)
        planned += stage.steps if is_count else stage.steps * recipe.steps
        if round(planned, 6) > recipe.steps:
            raise InputError(
                f"The stages take more than steps={recipe.steps}, which counts them all. "
                f"Raise it, or lower stages.{index}.steps."
            )
        stop = math.floor(planned + 0.5) + 1
        stages.append(Stage(index, range(start, stop), staged(recipe, stage)))
        start = stop
    stages.append(Stage(len(listed), range(start, recipe.steps + 1), recipe))
    return stages


def staged(recipe: Recipe, stage: StageSettings) -> Recipe:
    """Return the recipe with a stage's changes."""
    values = recipe.model_dump(exclude={"stages"})
    change_method(values, stage.algorithm)
    for section, changes in stage.model_dump(exclude={"steps"}).items():
        values[section] |= changes
    return Recipe.model_validate(with_preset(values)).resolved()
