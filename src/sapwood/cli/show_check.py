"""The output of `sapwood check`."""

import textwrap

from sapwood.cli.output import echo, format_list, show_finding
from sapwood.core.text import cut
from sapwood.eval.check_report import Preview
from sapwood.train import CheckReport

MAX_SHOWN_CHARACTERS = 4000  # of one message
MAX_SHOWN_ANSWER = 300
_CUT_MARKER = "\n[{:,} more characters, which --json has]\n"


def show_check(report: CheckReport) -> None:
    for preview in report.previews:
        _show_preview(preview)
    _show_baselines(report)
    _show_worlds(report)
    _show_difficulty(report)
    for finding in report.findings:
        show_finding(finding)
    if report.passed:
        echo(f"\nPassed: {', '.join(report.passed)}.", "green")
    if report.not_checked:
        echo("\n  ".join(["\nNot checked:", *report.not_checked]))


def _show_baselines(report: CheckReport) -> None:
    headline = f"{report.tasks} tasks"
    if report.played < report.tasks:
        headline += f", {report.played} of them played"
    echo(headline, "bold")
    rates = {
        "reference solutions": report.reference_success,
        "doing nothing": report.empty_success,
        "the best constant": report.best_constant_success,
        "share guessable": report.guessable_share,
    }
    for name, rate in rates.items():
        _show_row(name, "not checked" if rate is None else f"{rate:.3f}")
    _show_row("variety", f"{report.variety:.0f} kinds")


def _show_worlds(report: CheckReport) -> None:
    for depth in report.worlds:
        echo(f"\nThe depth of {depth.world}", "bold")
        for name in ("claims", "rules", "views", "workflows", "grading"):
            share = getattr(depth, name)
            _show_row(name, f"{share.passed} of {share.of}" if share.of else "not checked")
        _show_row("without effect", format_list([*depth.dead_tools, *depth.dead_parameters]) or "nothing")
        if depth.failures:
            counts = [f"{count} by the {part}" for part, count in depth.failures.items()]
            _show_row("failed episodes", ", ".join(counts))


def _show_difficulty(report: CheckReport) -> None:
    if not report.difficulty:
        return
    echo(f"\nWith {report.difficulty.rollouts} attempts by the model", "bold")
    for name in ("all_fail", "mixed", "all_pass", "unscored"):
        tasks = getattr(report.difficulty, name)
        echo(f"  {name.replace('_', ' '):<9}{len(tasks):>5}  {format_list(tasks)}")


def _show_preview(preview: Preview) -> None:
    name = f"{preview.env}/{preview.task}" if preview.env else preview.task
    title = f"Task {name}, as the model will see it" if preview.messages else f"Task {name}"
    echo(title, "bold")
    for message in preview.messages:
        echo(f"  {message.role}:", "dim")
        echo(textwrap.indent(cut(message.content, MAX_SHOWN_CHARACTERS, _CUT_MARKER), "    "))
    lines = {
        "tools": ", ".join(preview.tools),
        "answer": " ".join(cut(preview.answer or "", MAX_SHOWN_ANSWER, _CUT_MARKER).split()),
        "answer column": preview.answer_column,
    }
    if preview.columns or preview.unread_columns:
        read = dict.fromkeys(name for names in preview.columns.values() for name in names)
        lines["columns read"] = ", ".join(read)
        lines["nothing reads"] = ", ".join(preview.unread_columns) or "no column is left over"
        lines["rows left out"] = format_list(preview.left_out)
    for label, text in lines.items():
        if text:
            _show_row(label, text)
    echo()


def _show_row(label: str, text: str) -> None:
    echo(f"  {label:<21}{text}")
