"""The output of `sapwood forge`."""

from sapwood.cli.output import echo, format_count, format_duration, format_list
from sapwood.forge import ForgeReport


def show_forge(report: ForgeReport) -> None:
    tasks = format_count(report.tasks, "task")
    functions = format_count(report.functions, "function")
    echo(f"{tasks} from {functions}, in {format_duration(report.seconds)}", "bold")
    echo(f"  {'stage':<13}{'fell':>5}{'left':>6}")
    left = report.functions - report.untried
    for stage, count in report.fell.items():
        left -= count
        dropped = [entry for entry in report.dropped if entry.stage == stage]
        example = f"  {dropped[0].function}: {dropped[0].reason}" if dropped else ""
        echo(f"  {stage:<13}{count:>5}{left:>6}{example}")
    if report.untried:
        echo(f"Not tried, as there were enough tasks: {format_count(report.untried, 'function')}.")
    if report.unread:
        unread = [f"{name} ({reason})" for name, reason in report.unread.items()]
        echo(f"Files left out: {format_list(unread)}", "yellow")
    if report.recipe:
        splits = [f"{count} {split}" for split, count in report.splits.items()]
        echo(f"Splits: {', '.join(splits)}.")
        echo(f"Recipe: {report.recipe}", "green")
    else:
        echo("No function made a task. report.json gives the reason for each.", "bold red")
