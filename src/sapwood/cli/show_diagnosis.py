"""The output of `sapwood doctor`, with and without --confirm."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from sapwood.cli.output import echo, format_duration, show_finding
from sapwood.doctor import Diagnosis
from sapwood.logs.records import RoleSignal

if TYPE_CHECKING:
    from sapwood.evolve import Confirmation

_COLUMN_WIDTH = 15
# The words and the style for each of the gate's verdicts.
_VERDICTS = {
    "better": ("confirmed", "green"),
    "provisional": ("confirmed provisionally", "yellow"),
    "worse": ("makes it worse", "red"),
    "undecided": ("not confirmed", ""),
}
_ROLE_METRICS: dict[RoleSignal, str] = {
    "reward": "reward",
    "invalid": "bad actions",
    "signal": "with signal",
    "advantage": "advantage",
    "grad_norm": "gradient norm",
}


def show_diagnosis(diagnosis: Diagnosis) -> None:
    size = f"{diagnosis.episodes:,} episodes"
    if diagnosis.steps:
        size = f"{diagnosis.steps:,} steps, {size}"
    echo(f"{diagnosis.path}: {diagnosis.framework}, {size}", "bold")
    if diagnosis.success_channel not in (None, "success"):
        echo(
            f"  Success is read from {diagnosis.success_channel}. --field success=NAME names another.", "dim"
        )
    for note in diagnosis.notes:
        echo(f"  {note}", "yellow")
    _show_roles(diagnosis)
    for finding in diagnosis.findings:
        show_finding(finding)
    if not diagnosis.findings:
        echo("\nNo finding, in what this log can show.")
    if diagnosis.passed:
        echo(f"\nPassed: {', '.join(diagnosis.passed)}.", "green")
    _show_not_checked(diagnosis)


def _show_not_checked(diagnosis: Diagnosis) -> None:
    if not diagnosis.not_checked:
        return
    ids_by_reason: dict[str, list[str]] = defaultdict(list)
    for check in diagnosis.not_checked:
        ids_by_reason[f"{check.reason} {check.to_log}"].append(check.id)
    echo("\nNot checked:")
    for reason, ids in ids_by_reason.items():
        echo(f"  {', '.join(ids)}")
        echo(f"    {reason}", "dim")


def _show_roles(diagnosis: Diagnosis) -> None:
    if not diagnosis.roles:
        return
    width = max(map(len, [*diagnosis.roles, "lately"]))

    def row(label: str, cells: Iterable[str]) -> str:
        columns = "".join(cell.rjust(_COLUMN_WIDTH) for cell in cells)
        return f"  {label:<{width}}{columns}".rstrip()

    echo("\n" + row("lately", _ROLE_METRICS.values()), "dim")
    for role, metrics in diagnosis.roles.items():
        echo(row(role, [f"{metrics[name]:.2f}" if name in metrics else "" for name in _ROLE_METRICS]))


def show_confirmation(confirmation: "Confirmation") -> None:
    # A diagnosis alone does without the imports of `evolve`.
    from sapwood.evolve.describe import describe_decision, describe_gain

    show_diagnosis(confirmation.diagnosis)
    for name in confirmation.untested:
        echo(f"\nThe fix for {name} is no setting, so it was not tested.")
    report = confirmation.gate
    if report is None:
        echo("\nThere is no fix to test.")
        return
    echo(
        f"\nWith and without each fix, for {confirmation.steps} steps from step {confirmation.from_step}",
        "bold",
    )
    if not report.decisions:
        forecast = report.forecast
        echo(
            f"  This would take about {format_duration(forecast.seconds)} and {forecast.endpoint_calls} "
            f"endpoint calls, and find a gain of {describe_gain(forecast.smallest_gain, forecast.measure)}."
        )
    for name, decision in report.decisions.items():
        word, style = _VERDICTS[decision.verdict]
        echo(f"  {name}: {word}. {describe_decision(decision, 'seeds')}", style)
