"""A run as a chain of stages, each with an algorithm of its own and all on the same weights."""

import math
from dataclasses import dataclass

from sapwood.config.presets import own_critic, renamed
from sapwood.config.settings import Recipe, StageSettings
from sapwood.core.errors import InputError

# ETO imitates, and then has three rounds, each against the weights that the last one left.
_ETO = (StageSettings(steps=0.25, algorithm={"name": "sft"}), *[StageSettings(steps=0.25)] * 2)


@dataclass(frozen=True)
class Stage:
    index: int
    steps: range
    recipe: Recipe  # with this stage's changes


def stages_of(recipe: Recipe) -> list[Stage]:
    """The listed stages, then the recipe's own algorithm for any steps that remain. One may have none."""
    listed = recipe.stages or (_ETO if recipe.algorithm.name == "eto" else ())
    stages, planned = list[Stage](), 0.0
    for index, stage in enumerate(listed):
        done = math.floor(planned + 0.5)
        planned += stage.steps if isinstance(stage.steps, int) else stage.steps * recipe.steps
        if round(planned, 6) > recipe.steps:
            raise InputError(
                f"The stages take more than steps={recipe.steps}, which counts them all. "
                f"Raise it, or lower stages.{index}.steps."
            )
        stages.append(Stage(index, range(done + 1, math.floor(planned + 0.5) + 1), staged(recipe, stage)))
    return [*stages, Stage(len(listed), range(math.floor(planned + 0.5) + 1, recipe.steps + 1), recipe)]


def staged(recipe: Recipe, stage: StageSettings) -> Recipe:
    values = recipe.model_dump(exclude={"stages"})
    if "name" in stage.algorithm:
        values["critic"] = own_critic(values["critic"], recipe.algorithm.name)
        values["algorithm"] = renamed(values["algorithm"], stage.algorithm["name"])
    for section, changes in stage.model_dump(exclude={"steps"}).items():
        values[section] |= changes
    return Recipe.model_validate(values).resolved()
