from collections.abc import Sequence

from sapwood.cli.text import say
from sapwood.train import CheckReport

MAX_SHOWN_TASKS = 12
_STYLES = {"critical": "bold red", "warning": "yellow", "info": ""}


def show_check(report: CheckReport) -> None:
    say(
        f"{report.tasks} tasks" + f", {report.played} of them played" * (report.played < report.tasks), "bold"
    )
    rates = {
        "reference solutions": report.reference_success,
        "doing nothing": report.empty_success,
        "the best constant": report.best_constant_success,
        "share guessable": report.guessable_share,
    }
    for name, rate in rates.items():
        say(f"  {name:<21}{'not checked' if rate is None else f'{rate:.3f}'}")
    say(f"  {'variety':<21}{report.variety:.0f} kinds")
    if difficulty := report.difficulty:
        say(f"\nWith {difficulty.rollouts} attempts by the model", "bold")
        for name in ("all_fail", "mixed", "all_pass", "unscored"):
            tasks = getattr(difficulty, name)
            say(f"  {name.replace('_', ' '):<9}{len(tasks):>5}  {_listed(tasks)}")
    for finding in report.findings:
        say(f"\n{finding.severity}: {finding.id} ({finding.part})", _STYLES[finding.severity])
        say(
            f"  {finding.evidence}\n  {finding.fix}"
            + f"\n  Tasks: {_listed(finding.tasks)}" * bool(finding.tasks)
        )
    if report.passed:
        say(f"\nPassed: {', '.join(report.passed)}.", "green")
    if report.not_checked:
        say("\n  ".join(["\nNot checked:", *report.not_checked]))


def _listed(tasks: Sequence[str]) -> str:
    more = len(tasks) - MAX_SHOWN_TASKS
    return ", ".join(tasks[:MAX_SHOWN_TASKS]) + f" and {more} more (--json lists all)" * (more > 0)
