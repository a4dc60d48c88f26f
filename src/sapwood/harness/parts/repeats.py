"""`harness.repeats`: keeping a model out of loops."""

from collections.abc import Sequence

from sapwood.core.message import images_in
from sapwood.harness.history import History

ALREADY_TRIED = "You have tried that already. Do something else."


def forbidden_repeats(history: History, rule: str) -> set[str]:
    """The lines of the actions that may not be taken again now."""
    if rule == "allow":  # the default, under which no turn goes through all before it
        return set()
    taken = [transition for transition in history.transitions if transition.action]
    opening_texts = [message.text for message in history.opening]
    observations = [(*opening_texts, *images_in(history.opening))]
    observations += [(*transition.results, *transition.images) for transition in taken]
    return forbidden_actions([transition.line for transition in taken], observations, rule)


def forbidden_actions(
    actions: Sequence[str], observations: Sequence[Sequence[object]], rule: str
) -> set[str]:
    """The actions that the rule now forbids. `observations` come before each action, and after the last."""
    if rule == "allow":
        return set()
    if rule == "never":
        return set(actions)
    current = observations[-1]
    return {
        action for action, observation in zip(actions, observations, strict=False) if observation == current
    }
