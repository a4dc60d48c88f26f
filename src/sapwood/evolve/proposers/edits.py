"""Edits of a harness that need no language model. None knows anything about any one task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sapwood.config.harness import AS_IT_IS
from sapwood.evolve.candidates.proposals import Evidence, Proposal, UnreadableReply

MOST_WORKED = 12
PLAN_TOKENS = 48
_LINES = {"task": "{task}", "history": "Done so far: {history}", "actions": "You can: {actions}"}


@dataclass(frozen=True)
class Edit:
    name: str
    part: str  # the key of `[harness]`
    make: Callable[[Evidence], Any]  # its new value; None if the edit does not suit

    def proposal(self, evidence: Evidence, remark: str = "") -> Proposal | UnreadableReply | None:
        if isinstance(value := self.make(evidence), UnreadableReply):
            return replace(value, edit=self.name)
        if value is None or value == getattr(evidence.recipe.harness, self.part):
            return None
        reason = f"{self.name.capitalize()}. {remark}".strip()
        return Proposal(reason, settings={f"harness.{self.part}": value}, edit=self.name)


def _with_successes(count: int, instead_of: int = 0) -> Callable[[Evidence], Any]:
    """Of the shorter half, as a success that wanders teaches to wander."""

    def make(evidence: Evidence) -> Any:
        shown, rng = list(evidence.recipe.harness.worked), evidence.rng
        unused = sorted((one for one in evidence.solved if one not in shown), key=len)
        if len(unused) < count or not instead_of <= len(shown) <= MOST_WORKED - count + instead_of:
            return None
        for _ in range(instead_of):
            del shown[rng.randrange(len(shown))]
        return (*shown, *rng.sample(unused[: max(count, (len(unused) + 1) // 2)], count))

    return make


def _reordered(evidence: Evidence) -> Any:
    shown = evidence.recipe.harness.worked
    return tuple(evidence.rng.sample(shown, len(shown)))


def _with_line(field: str) -> Callable[[Evidence], Any]:
    """Or without, if the frame has it."""

    def make(evidence: Evidence) -> str | None:
        lines = evidence.recipe.harness.observation_format.split("\n")
        line = _LINES[field]
        if not _has_turns(evidence) or (field == "actions" and not evidence.lists_actions):
            return None
        return (
            "\n".join([one for one in lines if one != line] if line in lines else [*lines, line]) or AS_IT_IS
        )

    return make


def _has_turns(evidence: Evidence, more_than: int = 1) -> bool:
    return any(len(episode.actions) > more_than for episode in evidence.episodes)


def _outlasts_the_window(evidence: Evidence) -> bool:
    return _has_turns(evidence, evidence.recipe.harness.window + 1)


def _has_mistakes(evidence: Evidence) -> bool:
    return any(turn.is_bad for episode in evidence.episodes for turn in episode.actions)


def _may_choose(evidence: Evidence) -> bool:
    recipe = evidence.recipe
    return evidence.lists_actions and not (recipe.model.url or recipe.sampler.server)


def _when(suits: Callable[[Evidence], object], value: object) -> Callable[[Evidence], object]:
    return lambda evidence: value if suits(evidence) else None


EDITS: Sequence[Edit] = (
    Edit("show one of its own successes", "worked", _with_successes(1)),
    Edit("show three of its own successes", "worked", _with_successes(3)),
    Edit("swap an example", "worked", _with_successes(1, instead_of=1)),
    Edit("drop an example", "worked", _with_successes(0, instead_of=1)),
    Edit("reorder the examples", "worked", _reordered),
    Edit("show only its own successes", "examples", _when(lambda e: e.recipe.harness.worked, False)),
    Edit("repeat the task", "observation_format", _with_line("task")),
    Edit("list the actions so far", "observation_format", _with_line("history")),
    Edit("list the possible actions", "observation_format", _with_line("actions")),
    Edit("forget old turns", "context", _when(_outlasts_the_window, "window")),
    Edit("sum up old turns", "context", _when(_outlasts_the_window, "summary")),
    Edit("keep only the last turn", "window", _when(lambda e: e.recipe.harness.context != "full", 1)),
    Edit("repeat no action in one place", "repeats", _when(_has_turns, "not_in_place")),
    Edit("repeat no action at all", "repeats", _when(_has_turns, "never")),
    Edit("retry a mistake", "retries", _when(_has_mistakes, 2)),
    Edit("choose among allowed actions", "allowed_actions", _when(_may_choose, True)),
    Edit("plan first", "plan_tokens", _when(_has_turns, PLAN_TOKENS)),
)
