"""The model does not know what its actions do."""

from sapwood.doctor import remedies
from sapwood.doctor.run_stats import Detection, RunStats
from sapwood.logs.records import Signal
from sapwood.stats.trends import Curve

INVALID = 0.3
REPEATED = 0.3
_MISTAKES: dict[Signal, str] = {"invalid": "malformed or invalid", "tool_error": "answered with an error"}


def invalid_actions(chart: RunStats) -> Detection | None:
    chart.need("moves", "invalid", "tool_error")
    # A role that acts rarely would not show among all actions.
    suspects: list[tuple[str, Signal, Curve | None]] = [
        (f"the role {role}", "invalid", curves.get("invalid")) for role, curves in chart.roles.items()
    ]
    suspects += [("the model", signal, chart.curves.get(signal)) for signal in _MISTAKES]
    for whose, signal, curve in suspects:
        if curve and curve.exceeds(INVALID):
            share = curve.tail.mean
            return Detection(
                "model",
                chart.unless_learning("critical" if share >= 0.8 else "warning"),
                f"{chart.lately(curve)}, {share:.0%} of {whose}'s actions were {_MISTAKES[signal]}.",
                remedies.TEACH_ACTIONS,
                curve.high_since(),
                {signal: share},
                chart.examples(signal),
            )
    return None


def repeated_actions(chart: RunStats) -> Detection | None:
    curve = chart.need("moves", "repeated")
    if not curve.exceeds(REPEATED):
        return None
    evidence = (
        f"{chart.lately(curve)}, {curve.tail.mean:.0%} of turns repeated an earlier action of their episode, "
        "and got the same result again."
    )
    return Detection(
        "model",
        chart.unless_learning("warning"),
        evidence,
        remedies.STOP_LOOPS,
        curve.high_since(),
        {"repeated": curve.tail.mean},
        chart.examples("repeated"),
    )
