"""Whether a request tells the agent enough. No language is understood: values are looked for."""

import itertools
import math
import re
from collections import defaultdict
from typing import Any

from sapwood.core.errors import InputError
from sapwood.worlds.checks.calls import value_pattern
from sapwood.worlds.checks.reference_runs import ReferenceRun
from sapwood.worlds.instances import TemplateInstance, instantiate, parsed
from sapwood.worlds.world import World

NUMBERS = 200  # the latest, among which a sum or difference is looked for
RIVALS = 20


def unknowable(walk: ReferenceRun, world: World) -> str | None:
    """An argument of the solution that comes from the row, and that the agent is never told."""
    told = "\n".join([world.instructions, walk.task.data["request"]])
    written = [parsed(line, world.tools, "a template") for line in walk.filling.template.solution]
    for call, effect in zip(written, walk.scene.work, strict=False):
        for name, value in effect.call.arguments.items():
            if value != call.arguments.get(name) and not _is_known(value, told):
                return f"{call.name} needs the {name} {value!r:.60}, which the agent is never told"
        told += f"\n{effect.result}"
    return None


def unseen_answer(walk: ReferenceRun) -> str | None:
    """A solution that ends in its own `answer` has worked it out."""
    answer, template = walk.goal.answer, walk.filling.template
    if answer is None or len(walk.calls) <= len(template.solution):
        return None
    if any(value_pattern(answer).search(effect.result) for effect in walk.scene.work):
        return None
    return f"the answer is {answer!r:.60}, which no result of the solution holds"


class Requests:
    """Those of all rows, not only of the rows that became tasks."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._asking = defaultdict[str, list[TemplateInstance]](list)
        for template in world.templates:
            for filling in instantiate(template, world._image):
                self._asking[filling.request].append(filling)

    def ambiguity(self, walk: ReferenceRun) -> str | None:
        """The same words, in the same state, that ask for something else."""
        ours = walk.goal
        for rival in self._asking.get(walk.task.data["request"], [])[:RIVALS]:
            if rival == walk.filling:
                continue
            try:
                theirs = self._world._goal(rival.task())
            except InputError:  # its own task reports that
                continue
            asked = [(goal.required, goal.answer, goal.forbidden) for goal in (ours, theirs)]
            if ours.start == theirs.start and asked[0] != asked[1]:
                own = walk.filling.values
                differing = ", ".join(name for name, value in rival.values.items() if own.get(name) != value)
                row = f"a row of {rival.template.name!r}" + f" with another {differing}" * bool(differing)
                return f"its request also stands for {row}, which has another goal"
        return None


def _is_known(value: Any, told: str) -> bool:
    if isinstance(value, bool) or value_pattern(value).search(told):
        return True
    if isinstance(value, list):
        return all(_is_known(one, told) for one in value)
    if not isinstance(value, int | float):
        return False
    pairs = itertools.combinations(map(float, re.findall(r"\d+(?:\.\d+)?", told)[-NUMBERS:]), 2)
    return any(math.isclose(value, worked) for a, b in pairs for worked in (a + b, abs(a - b)))
