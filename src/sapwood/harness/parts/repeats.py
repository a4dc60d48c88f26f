"""`harness.repeats`: keeping a model out of loops."""

from collections.abc import Sequence

from sapwood.core.message import images_in
from sapwood.harness.history import History

ALREADY_TRIED = "You have tried that already. Do something else."


def spent(course: History, rule: str) -> set[str]:
    """The actions that may not be taken again now."""
    moves = [move for move in course.moves if move.sent]
    opening = (*(message.text for message in course.opening), *images_in(course.opening))
    places = [opening, *((*move.results, *move.images) for move in moves)]
    return barred([move.line for move in moves], places, rule)


def barred(actions: Sequence[str], places: Sequence[Sequence[object]], rule: str) -> set[str]:
    """A place is what the environment showed: before each of the actions, and then after the last."""
    if rule == "allow":
        return set()
    return {
        one for one, place in zip(actions, places, strict=False) if rule == "never" or place == places[-1]
    }
