"""HSI's evolver: it makes one edit of the harness at a time, first those that have gained the most so far."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sapwood.config.loader import amended
from sapwood.config.settings import Recipe
from sapwood.core.errors import InputError
from sapwood.evolve.candidates.admission import why_forbidden
from sapwood.evolve.candidates.proposals import Evidence, Proposal, UnreadableReply
from sapwood.evolve.proposers import edits, rewrites
from sapwood.evolve.proposers.edits import HarnessEdit
from sapwood.runs.lessons import EditGain

PRIOR_GAIN = 0.1  # what an edit is expected to bring before it has been tried
PRIOR_TASKS = 20  # the weight of that prior, and the least weight of a lesson
EXPLORATION_NOISE = 0.03  # the standard deviation of what is added to each expected gain
MAX_RANDOM_EDITS = 3

EDITS: Sequence[HarnessEdit] = (*edits.EDITS, *rewrites.EDITS)


def check(recipe: Recipe) -> None:
    """Raise `InputError` if the recipe leaves no edit to make."""
    # A benchmark's own evolver runs in this proposer's place.
    if not recipe.bench.evolver and not allowed_edits(recipe):
        raise InputError(
            "hsi has no edit for evolve.parts. List others, or for instructions, tools, notes and code, "
            "set evolve.model."
        )


def hsi(evidence: Evidence) -> Iterator[Proposal | UnreadableReply]:
    """Propose each edit that suits, in the order of its expected gain, which its reason states."""
    gains = {edit.name: expected_gain(edit, evidence.lessons) for edit in EDITS}
    # Without the noise, edits with the same expected gain would always come in the order of their list.
    priorities = {name: gain + evidence.rng.gauss(0, EXPLORATION_NOISE) for name, gain in gains.items()}
    for edit in sorted(allowed_edits(evidence.recipe), key=lambda edit: -priorities[edit.name]):
        proposal = edit.proposal(evidence, remark=f"{100 * gains[edit.name]:+.0f} points are expected.")
        if proposal:
            yield proposal


def expected_gain(edit: HarnessEdit, lessons: Sequence[EditGain]) -> float:
    """Return an edit's mean gain by task, shrunk towards `PRIOR_GAIN` while there is little to go on."""
    measured = [
        (lesson.gain, max(lesson.tasks, PRIOR_TASKS)) for lesson in lessons if lesson.edit == edit.name
    ]
    if not measured:
        return PRIOR_GAIN
    total_gain = PRIOR_GAIN * PRIOR_TASKS + math.fsum(gain * tasks for gain, tasks in measured)
    total_tasks = PRIOR_TASKS + sum(tasks for _, tasks in measured)
    return total_gain / total_tasks


def allowed_edits(recipe: Recipe) -> list[HarnessEdit]:
    """List the edits that this recipe lets a proposal make."""
    available = EDITS if recipe.evolve.model else edits.EDITS
    return [edit for edit in available if not why_forbidden(f"harness.{edit.key}", recipe)]


def random_edits(evidence: Evidence) -> dict[str, Any]:
    """Return the changes of one or a few random edits, each made on top of the last."""
    changes: dict[str, Any] = {}
    for _ in range(evidence.rng.randint(1, MAX_RANDOM_EDITS)):
        changes |= _random_edit(replace(evidence, recipe=amended(evidence.recipe, changes)))
    return changes


def _random_edit(evidence: Evidence) -> Mapping[str, Any]:
    allowed = allowed_edits(evidence.recipe)
    for edit in evidence.rng.sample(allowed, len(allowed)):
        proposal = edit.proposal(evidence)
        if isinstance(proposal, Proposal):
            return proposal.settings
    return {}
