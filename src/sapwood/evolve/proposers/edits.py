"""Edits of a harness that need no language model. None knows anything about any one task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sapwood.config.harness import AS_IT_IS
from sapwood.evolve.candidates.proposals import Evidence, Proposal, UnreadableReply

MAX_EXAMPLES = 12
PLAN_TOKENS = 48
RETRIES = 2
_OBSERVATION_LINES = {"task": "{task}", "history": "Done so far: {history}", "actions": "You can: {actions}"}

NewValue = Callable[[Evidence], Any]  # gives a key's new value, or None if the edit does not suit


@dataclass(frozen=True)
class HarnessEdit:
    """A kind of change to one key of `[harness]`."""

    name: str  # lessons are stored under it
    key: str
    new_value: NewValue

    def proposal(self, evidence: Evidence, remark: str = "") -> Proposal | UnreadableReply | None:
        """Apply the edit to the evidence's harness. Return None if it does not suit or changes nothing."""
        value = self.new_value(evidence)
        if isinstance(value, UnreadableReply):
            return replace(value, edit=self.name)
        if value is None or value == getattr(evidence.recipe.harness, self.key):
            return None
        reason = f"{self.name.capitalize()}. {remark}".strip()
        return Proposal(reason, settings={f"harness.{self.key}": value}, edit=self.name)


def _change_examples(*, add: int = 0, remove: int = 0) -> NewValue:
    """Remove some few-shot examples at random, and add some of the model's own successes."""

    def new_examples(evidence: Evidence) -> Any:
        examples = list(evidence.recipe.harness.worked)
        unused = sorted((example for example in evidence.solved if example not in examples), key=len)
        if len(unused) < add or len(examples) < remove or len(examples) - remove + add > MAX_EXAMPLES:
            return None
        for _ in range(remove):
            del examples[evidence.rng.randrange(len(examples))]
        # They come from the shorter half, because a success that wanders teaches the model to wander.
        half = (len(unused) + 1) // 2
        shortest = unused[: max(add, half)]
        return (*examples, *evidence.rng.sample(shortest, add))

    return new_examples


def _reorder_examples(evidence: Evidence) -> Any:
    examples = evidence.recipe.harness.worked
    return tuple(evidence.rng.sample(examples, len(examples)))


def _toggle_line(field: str) -> NewValue:
    """Add a line to the format of observations, or remove it if it is there."""

    def new_format(evidence: Evidence) -> str | None:
        if not _is_multi_turn(evidence) or (field == "actions" and not evidence.lists_actions):
            return None
        lines = evidence.recipe.harness.observation_format.split("\n")
        toggled = _OBSERVATION_LINES[field]
        if toggled not in lines:
            return "\n".join([*lines, toggled])
        return "\n".join(line for line in lines if line != toggled) or AS_IT_IS

    return new_format


def _when(suits: Callable[[Evidence], bool], value: object) -> NewValue:
    return lambda evidence: value if suits(evidence) else None


def _is_multi_turn(evidence: Evidence) -> bool:
    return any(len(episode.actions) > 1 for episode in evidence.episodes)


def _outlasts_the_window(evidence: Evidence) -> bool:
    window = evidence.recipe.harness.window
    return any(len(episode.actions) > window + 1 for episode in evidence.episodes)


def _has_own_examples(evidence: Evidence) -> bool:
    return bool(evidence.recipe.harness.worked)


def _trims_the_context(evidence: Evidence) -> bool:
    return evidence.recipe.harness.context != "full"


def _has_mistakes(evidence: Evidence) -> bool:
    return any(turn.is_bad for episode in evidence.episodes for turn in episode.actions)


def _can_constrain_actions(evidence: Evidence) -> bool:
    # Only Sapwood's own sampler can hold a reply to a list of actions.
    is_sampled_elsewhere = evidence.recipe.model.url or evidence.recipe.sampler.server
    return evidence.lists_actions and not is_sampled_elsewhere


EDITS: Sequence[HarnessEdit] = (
    HarnessEdit("show one of its own successes", "worked", _change_examples(add=1)),
    HarnessEdit("show three of its own successes", "worked", _change_examples(add=3)),
    HarnessEdit("swap an example", "worked", _change_examples(add=1, remove=1)),
    HarnessEdit("drop an example", "worked", _change_examples(remove=1)),
    HarnessEdit("reorder the examples", "worked", _reorder_examples),
    HarnessEdit("show only its own successes", "examples", _when(_has_own_examples, False)),
    HarnessEdit("repeat the task", "observation_format", _toggle_line("task")),
    HarnessEdit("list the actions so far", "observation_format", _toggle_line("history")),
    HarnessEdit("list the possible actions", "observation_format", _toggle_line("actions")),
    HarnessEdit("forget old turns", "context", _when(_outlasts_the_window, "window")),
    HarnessEdit("sum up old turns", "context", _when(_outlasts_the_window, "summary")),
    HarnessEdit("keep only the last turn", "window", _when(_trims_the_context, 1)),
    HarnessEdit("repeat no action in one place", "repeats", _when(_is_multi_turn, "not_in_place")),
    HarnessEdit("repeat no action at all", "repeats", _when(_is_multi_turn, "never")),
    HarnessEdit("retry a mistake", "retries", _when(_has_mistakes, RETRIES)),
    HarnessEdit("choose among allowed actions", "allowed_actions", _when(_can_constrain_actions, True)),
    HarnessEdit("plan first", "plan_tokens", _when(_is_multi_turn, PLAN_TOKENS)),
)
