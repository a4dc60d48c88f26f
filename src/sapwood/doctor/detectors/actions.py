"""Detectors of a model that does not know what its actions do."""

from sapwood.doctor import remedies
from sapwood.doctor.run_stats import Detection, RunStats
from sapwood.logs.records import Signal
from sapwood.stats.trends import Curve

# Shares of actions.
INVALID = 0.3
MOSTLY_INVALID = 0.8
REPEATED = 0.3
_MISTAKES: dict[Signal, str] = {"invalid": "malformed or invalid", "tool_error": "answered with an error"}


def invalid_actions(stats: RunStats) -> Detection | None:
    """Find a model, or one role of a team, whose actions are often refused."""
    stats.require("moves", "invalid", "tool_error")
    # A role that acts rarely would not show among all actions.
    suspects: list[tuple[str, Signal, Curve | None]] = [
        (f"the role {role}", "invalid", curves.get("invalid")) for role, curves in stats.roles.items()
    ]
    suspects += [("the model", signal, stats.curves.get(signal)) for signal in _MISTAKES]
    for actor, signal, curve in suspects:
        if curve and curve.exceeds(INVALID):
            share = curve.tail.mean
            return Detection(
                part="model",
                severity=stats.unless_learning("critical" if share >= MOSTLY_INVALID else "warning"),
                evidence=f"{stats.lately(curve)}, {share:.0%} of {actor}'s actions were {_MISTAKES[signal]}.",
                remedy=remedies.TEACH_ACTIONS,
                onset=curve.high_since(),
                numbers={signal: share},
                examples=stats.examples(signal),
            )
    return None


def repeated_actions(stats: RunStats) -> Detection | None:
    """Find a model that loops on one action."""
    curve = stats.require("moves", "repeated")
    if not curve.exceeds(REPEATED):
        return None
    share = curve.tail.mean
    return Detection(
        part="model",
        severity=stats.unless_learning("warning"),
        evidence=(
            f"{stats.lately(curve)}, {share:.0%} of turns repeated an earlier action of their episode, "
            "and got the same result again."
        ),
        remedy=remedies.STOP_LOOPS,
        onset=curve.high_since(),
        numbers={"repeated": share},
        examples=stats.examples("repeated"),
    )
