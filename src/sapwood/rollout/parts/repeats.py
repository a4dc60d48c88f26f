"""`harness.repeats`: keeping a model out of loops."""

from sapwood.rollout.course import Course

ALREADY_TRIED = "You have tried that already. Do something else."


def spent(course: Course, rule: str) -> set[str]:
    """The actions that may not be taken again now. A place is what the environment said last."""
    if rule == "allow":
        return set()
    moves = [move for move in course.moves if move.sent]
    places = [tuple(message.text for message in course.opening), *(move.results for move in moves)]
    return {m.line for m, place in zip(moves, places, strict=False) if rule == "never" or place == places[-1]}
