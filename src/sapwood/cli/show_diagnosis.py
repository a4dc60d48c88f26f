from collections import defaultdict
from typing import TYPE_CHECKING

from sapwood.cli.text import clock, say, say_finding
from sapwood.doctor import Diagnosis
from sapwood.logs.records import RoleSignal

if TYPE_CHECKING:
    from sapwood.evolve import Confirmation

_VERDICTS = {
    "better": ("confirmed", "green"),
    "provisional": ("confirmed provisionally", "yellow"),
    "worse": ("makes it worse", "red"),
    "undecided": ("not confirmed", ""),
}
_ROLE_FIGURES: dict[RoleSignal, str] = {
    "reward": "reward",
    "invalid": "bad actions",
    "signal": "with signal",
    "advantage": "advantage",
    "grad_norm": "gradient norm",
}


def show_diagnosis(diagnosis: Diagnosis) -> None:
    counts = [f"{diagnosis.steps:,} steps"] * bool(diagnosis.steps) + [f"{diagnosis.episodes:,} episodes"]
    say(f"{diagnosis.path}: {diagnosis.framework}, {', '.join(counts)}", "bold")
    if diagnosis.success_channel not in (None, "success"):
        say(f"  Success is read from {diagnosis.success_channel}. --field success=NAME names another.", "dim")
    for note in diagnosis.notes:
        say(f"  {note}", "yellow")
    _show_roles(diagnosis)
    for finding in diagnosis.findings:
        say_finding(finding)
    if not diagnosis.findings:
        say("\nNo finding, in what this log can show.")
    if diagnosis.passed:
        say(f"\nPassed: {', '.join(diagnosis.passed)}.", "green")
    gaps: dict[str, list[str]] = defaultdict(list)
    for gap in diagnosis.not_checked:
        gaps[f"{gap.reason} {gap.to_log}"].append(gap.id)
    if gaps:
        say("\nNot checked:")
    for why, ids in gaps.items():
        say(f"  {', '.join(ids)}")
        say(f"    {why}", "dim")


def _show_roles(diagnosis: Diagnosis) -> None:
    if not diagnosis.roles:
        return
    width = max(map(len, [*diagnosis.roles, "lately"]))
    say(f"\n  {'lately':<{width}}" + "".join(f"{title:>15}" for title in _ROLE_FIGURES.values()), "dim")
    for role, figures in diagnosis.roles.items():
        cells = (f"{figures[name]:15.2f}" if name in figures else " " * 15 for name in _ROLE_FIGURES)
        say(f"  {role:<{width}}{''.join(cells)}".rstrip())


def show_confirmation(confirmation: "Confirmation") -> None:
    from sapwood.evolve.describe import (  # a diagnosis alone does without `evolve`
        describe_decision,
        describe_gain,
    )

    show_diagnosis(confirmation.diagnosis)
    for name in confirmation.untested:
        say(f"\nThe fix for {name} is no setting, so it was not tested.")
    if (report := confirmation.gate) is None:
        say("\nThere is no fix to test.")
        return
    say(
        f"\nWith and without each fix, for {confirmation.steps} steps from step {confirmation.from_step}",
        "bold",
    )
    if not report.decisions:
        forecast = report.forecast
        say(
            f"  This would take about {clock(forecast.seconds)} and {forecast.endpoint_calls} "
            f"endpoint calls, and find a gain of {describe_gain(forecast.smallest_gain, forecast.measure)}."
        )
    for name, decision in report.decisions.items():
        word, style = _VERDICTS[decision.verdict]
        say(f"  {name}: {word}. {describe_decision(decision, 'seeds')}", style)
