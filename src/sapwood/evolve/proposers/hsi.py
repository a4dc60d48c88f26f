"""HSI's evolver: it makes one edit of the harness at a time, first those that the lessons speak for."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sapwood.config.loader import amended
from sapwood.config.settings import Recipe
from sapwood.evolve.candidates.admission import closed
from sapwood.evolve.candidates.proposals import Evidence, Proposal, UnreadableReply
from sapwood.evolve.proposers import edits, rewrites
from sapwood.evolve.proposers.edits import Edit
from sapwood.runs.lessons import EditGain

HOPE = 0.1  # the gain that an edit is believed to bring before it is tried
CONVICTION = 20  # tasks: what that belief weighs, and the least that a lesson does
WHIM = 0.03
MOST_RANDOM_EDITS = 3

EDITS: Sequence[Edit] = (*edits.EDITS, *rewrites.EDITS)


def hsi(evidence: Evidence) -> Iterator[Proposal | UnreadableReply]:
    """Each says what it expects. To fall behind its parent on the ranking tasks refutes it."""
    worth = expectations(evidence.lessons)
    drawn = {edit.name: worth.get(edit.name, HOPE) + evidence.rng.gauss(0, WHIM) for edit in EDITS}
    for edit in sorted(open_edits(evidence.recipe), key=lambda edit: -drawn[edit.name]):
        expected = f"{100 * worth.get(edit.name, HOPE):+.0f} points are expected."
        if proposal := edit.proposal(evidence, expected):
            yield proposal


def random_edits(evidence: Evidence) -> dict[str, Any]:
    """The changes of one or a few edits that suit, each made on top of the last."""
    changes: dict[str, Any] = {}
    for _ in range(evidence.rng.randint(1, MOST_RANDOM_EDITS)):
        edited = replace(evidence, recipe=amended(evidence.recipe, changes))
        suited = open_edits(edited.recipe)
        proposals = (edit.proposal(edited) for edit in evidence.rng.sample(suited, len(suited)))
        changes |= next((one.settings for one in proposals if isinstance(one, Proposal)), {})
    return changes


def open_edits(recipe: Recipe) -> list[Edit]:
    return [
        edit
        for edit in EDITS
        if not closed(f"harness.{edit.part}", recipe) and (recipe.evolve.model or edit not in rewrites.EDITS)
    ]


def expectations(lessons: Sequence[EditGain]) -> Mapping[str, float]:
    """Each kind's mean gain by task, drawn towards `HOPE` while there is little to go on."""
    worth = {}
    for name in {lesson.edit for lesson in lessons}:
        own = [(one.gain, max(one.tasks, CONVICTION)) for one in lessons if one.edit == name]
        total = math.fsum(gain * tasks for gain, tasks in own)
        worth[name] = (HOPE * CONVICTION + total) / (CONVICTION + sum(tasks for _, tasks in own))
    return worth
