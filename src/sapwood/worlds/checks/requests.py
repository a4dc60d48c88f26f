"""Checking that a request tells the agent enough. This searches for values, and understands no language."""

import itertools
import math
import re
from collections import defaultdict
from typing import Any

from sapwood.core.errors import InputError
from sapwood.worlds.checks.calls import value_pattern
from sapwood.worlds.checks.reference_runs import ReferenceRun
from sapwood.worlds.goals import Goal
from sapwood.worlds.instances import TemplateInstance, instantiate, parse_call
from sapwood.worlds.world import World

MAX_NUMBERS = 200  # the latest that the agent has seen, among which a sum or difference is looked for
MAX_SAME_REQUESTS = 20  # rows with a task's request, whose goals are compared with its own


def find_unknown_argument(run: ReferenceRun, world: World) -> str | None:
    """Describe an argument of the solution that comes from the row, and that the agent is never told."""
    seen = "\n".join([world.instructions, run.task.data["request"]])
    unfilled_calls = [parse_call(line, world.tools, "a template") for line in run.instance.template.solution]
    for unfilled, effect in zip(unfilled_calls, run.trace.work, strict=False):
        for name, value in effect.call.arguments.items():
            comes_from_row = value != unfilled.arguments.get(name)
            if comes_from_row and not _is_known(value, seen):
                return f"{unfilled.name} needs the {name} {value!r:.60}, which the agent is never told"
        seen += f"\n{effect.result}"
    return None


def find_unseen_answer(run: ReferenceRun) -> str | None:
    """Describe an answer that no result of the solution holds."""
    answer = run.goal.answer
    # A solution that ends in its own `answer` call has worked the answer out.
    has_own_closing = len(run.calls) <= len(run.instance.template.solution)
    if answer is None or has_own_closing:
        return None
    if any(value_pattern(answer).search(effect.result) for effect in run.trace.work):
        return None
    return f"the answer is {answer!r:.60}, which no result of the solution holds"


class RequestIndex:
    """All rows of a world's templates by their request, also those that did not become tasks."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._instances = defaultdict[str, list[TemplateInstance]](list)
        for template in world.templates:
            for instance in instantiate(template, world._image):
                self._instances[instance.request].append(instance)

    def find_ambiguity(self, run: ReferenceRun) -> str | None:
        """Describe a row whose request has the same words, in the same state, but another goal."""
        for other in self._instances.get(run.task.data["request"], [])[:MAX_SAME_REQUESTS]:
            if other == run.instance:
                continue
            try:
                other_goal = self._world._goal(other.task())
            except InputError:  # its own task reports that
                continue
            if run.goal.start == other_goal.start and not _ask_the_same(run.goal, other_goal):
                values = run.instance.values
                columns = ", ".join(name for name, value in other.values.items() if values.get(name) != value)
                row = f"a row of {other.template.name!r}"
                if columns:
                    row += f" with another {columns}"
                return f"its request also stands for {row}, which has another goal"
        return None


def _ask_the_same(first: Goal, second: Goal) -> bool:
    return (
        first.required == second.required
        and first.answer == second.answer
        and first.forbidden == second.forbidden
    )


def _is_known(value: Any, seen: str) -> bool:
    """Return whether the value is in the text, or is the sum or difference of two of its numbers."""
    if isinstance(value, bool) or value_pattern(value).search(seen):
        return True
    if isinstance(value, list):
        return all(_is_known(item, seen) for item in value)
    if not isinstance(value, int | float):
        return False
    numbers = [float(number) for number in re.findall(r"\d+(?:\.\d+)?", seen)[-MAX_NUMBERS:]]
    return any(
        math.isclose(value, a + b) or math.isclose(value, abs(a - b))
        for a, b in itertools.combinations(numbers, 2)
    )
