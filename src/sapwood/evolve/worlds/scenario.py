"""A language model drafts a world from a description, and hears what the checks found in it."""

import logging
import random

from sapwood.config.loader import amended, load_recipe
from sapwood.config.settings import Recipe
from sapwood.core.digest import derive_seed
from sapwood.core.errors import InputError, RunError
from sapwood.evolve.candidates.proposer_model import asking
from sapwood.evolve.worlds.inspection import Inspection, inspect_world
from sapwood.evolve.worlds.prompts import again, patch_in, to_draft
from sapwood.runs.folder import RunFolder, write_recipe

log = logging.getLogger(__name__)

DRAFT = "draft.yaml"


def with_its_world(recipe: Recipe, folder: RunFolder) -> Recipe:
    """Drafted once, and then read from the folder."""
    if not recipe.evolve.scenario:
        return recipe
    if (
        not (path := folder.path / DRAFT).exists()
        or load_recipe(path).evolve.scenario != recipe.evolve.scenario
    ):
        write_recipe(path, _drafted(recipe, recipe.evolve.scenario))
    patches = [patch.written() for patch in load_recipe(path).env.patches]
    return amended(recipe, {"env.patches": patches, "evolve.scenario": None})


def _drafted(recipe: Recipe, scenario: str) -> Recipe:
    messages = opening = to_draft(scenario)
    with asking(recipe, random.Random(derive_seed(recipe.seed, "draft"))) as ask:
        for number in range(1, recipe.evolve.proposals + 1):
            (reply,) = ask([messages])
            try:
                patches = [patch.written() for patch in (*recipe.env.patches, patch_in(reply))]
                problem = _flaw(inspect_world(drafted := amended(recipe, {"env.patches": patches})))
            except InputError as error:
                problem = str(error)
            log.info("Draft %d: %s", number, problem or "It passes the checks.")
            if not problem:
                return drafted
            messages = again(opening, reply, problem)
    raise RunError(
        f"None of {number} drafts passed the checks. The last: {problem} "
        "Raise evolve.proposals or evolve.reply_tokens, or name a stronger evolve.model.",
        "state",
    )


def _flaw(found: Inspection) -> str | None:
    if certain := [fault for fault in found.depth.faults if fault.is_certain]:
        return f"The {certain[0].culprit} is at fault. {certain[0].evidence}."
    if not found.depth.rules.of:
        return "No claim has `refused`, so nothing shows that the world has a rule."
    if not found.depth.grading.of:
        return "No template has a `solution`."
    if len({task.split == "test" for task in found.tasks.values()}) < 2:
        return f"It has only {len(found.tasks)} tasks, and none is left to hold out. Give it more rows."
    return found.shortfall
