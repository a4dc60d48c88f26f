"""A language model drafts a world from a description, and revises it until the checks pass."""

import logging
import random

from sapwood.config.loader import amended, load_recipe
from sapwood.config.settings import Recipe
from sapwood.core.digest import derive_seed
from sapwood.core.errors import InputError, RunError
from sapwood.evolve.candidates.proposer_model import open_standalone_model
from sapwood.evolve.worlds.inspection import Inspection, inspect_world
from sapwood.evolve.worlds.prompts import draft_prompt, patch_in, retry_prompt
from sapwood.runs.folder import RunFolder, write_recipe

log = logging.getLogger(__name__)

DRAFT_FILE = "draft.yaml"


def with_drafted_world(recipe: Recipe, folder: RunFolder) -> Recipe:
    """Replace `evolve.scenario` by the patches that make its world. A resume reads them from the folder."""
    scenario = recipe.evolve.scenario
    if not scenario:
        return recipe
    path = folder.path / DRAFT_FILE
    if not path.exists() or load_recipe(path).evolve.scenario != scenario:
        write_recipe(path, _draft_world(recipe, scenario))
    patches = [patch.written() for patch in load_recipe(path).env.patches]
    return amended(recipe, {"env.patches": patches, "evolve.scenario": None})


def _draft_world(recipe: Recipe, scenario: str) -> Recipe:
    prompt = draft_prompt(scenario)
    messages = prompt
    rng = random.Random(derive_seed(recipe.seed, "draft"))
    with open_standalone_model(recipe, rng) as ask:
        for number in range(1, recipe.evolve.proposals + 1):
            (reply,) = ask([messages])
            try:
                patches = (*recipe.env.patches, patch_in(reply))
                drafted = amended(recipe, {"env.patches": [patch.written() for patch in patches]})
                problem = _first_problem(inspect_world(drafted))
            except InputError as error:
                problem = str(error)
            log.info("Draft %d: %s", number, problem or "It passes the checks.")
            if not problem:
                return drafted
            messages = retry_prompt(prompt, reply, problem)
    raise RunError(
        f"None of {number} drafts passed the checks. The last: {problem} "
        "Raise evolve.proposals or evolve.reply_tokens, or name a stronger evolve.model.",
        "state",
    )


def _first_problem(inspection: Inspection) -> str | None:
    """Return a sentence for the model about what keeps its draft from being used, if anything does."""
    for fault in inspection.depth.faults:
        if fault.is_certain:
            return f"The {fault.culprit} is at fault. {fault.evidence}."
    if not inspection.depth.rules.of:
        return "No claim has `refused`, so nothing shows that the world has a rule."
    if not inspection.depth.grading.of:
        return "No template has a `solution`."
    test_count = sum(task.split == "test" for task in inspection.tasks.values())
    if not 0 < test_count < len(inspection.tasks):
        return f"It has only {len(inspection.tasks)} tasks, and none is left to hold out. Give it more rows."
    return inspection.claims_problem
