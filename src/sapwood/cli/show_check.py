import textwrap

from sapwood.cli.text import listed, say, say_finding
from sapwood.core.text import cut
from sapwood.eval.check_report import Preview
from sapwood.train import CheckReport

MAX_SHOWN_CHARACTERS = 4000  # of one message


def show_check(report: CheckReport) -> None:
    for preview in report.previews:
        _show_preview(preview)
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
    for depth in report.worlds:
        say(f"\nThe depth of {depth.world}", "bold")
        for name in ("claims", "rules", "views", "workflows", "grading"):
            share = getattr(depth, name)
            say(f"  {name:<21}{f'{share.passed} of {share.of}' if share.of else 'not checked'}")
        say(f"  {'without effect':<21}{listed([*depth.dead_tools, *depth.dead_parameters]) or 'nothing'}")
        if depth.failures:
            owners = ", ".join(f"{count} by the {culprit}" for culprit, count in depth.failures.items())
            say(f"  {'failed episodes':<21}{owners}")
    if difficulty := report.difficulty:
        say(f"\nWith {difficulty.rollouts} attempts by the model", "bold")
        for name in ("all_fail", "mixed", "all_pass", "unscored"):
            tasks = getattr(difficulty, name)
            say(f"  {name.replace('_', ' '):<9}{len(tasks):>5}  {listed(tasks)}")
    for finding in report.findings:
        say_finding(finding)
    if report.passed:
        say(f"\nPassed: {', '.join(report.passed)}.", "green")
    if report.not_checked:
        say("\n  ".join(["\nNot checked:", *report.not_checked]))


def _show_preview(preview: Preview) -> None:
    name = f"{preview.env}/{preview.task}" if preview.env else preview.task
    title = f"Task {name}, as the model will see it" if preview.messages else f"Task {name}"
    say(title, "bold")
    for message in preview.messages:
        say(f"  {message.role}:", "dim")
        say(textwrap.indent(_shortened(message.content, MAX_SHOWN_CHARACTERS), "    "))
    lines = {
        "tools": ", ".join(preview.tools),
        "answer": " ".join(_shortened(preview.answer or "", 300).split()),
        "answer column": preview.answer_column,
    }
    if preview.columns or preview.unread_columns:
        read = dict.fromkeys(name for names in preview.columns.values() for name in names)
        lines["columns read"] = ", ".join(read)
        lines["nothing reads"] = ", ".join(preview.unread_columns) or "no column is left over"
        lines["rows left out"] = listed(preview.left_out)
    for label, text in lines.items():
        if text:
            say(f"  {label:<21}{text}")
    say()


def _shortened(text: str, most: int) -> str:
    return cut(text, most, "\n[{:,} more characters, which --json has]\n")
