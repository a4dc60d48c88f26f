"""Text from users, models and environments is never markup or terminal codes here."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from sapwood.core.finding import Finding
from sapwood.core.text import printable
from sapwood.core.usage import Usage
from sapwood.runs.evaluations import Evaluation
from sapwood.stats.intervals import Interval

MAX_SHOWN_TASKS = 12
NO_SUCCESS = "No reward function is known to judge correctness. For a success rate, name one in env.success."
_STYLES = {"critical": "bold red", "warning": "yellow", "info": ""}


def say(text: str = "", style: str = "") -> None:
    Console(soft_wrap=True).print(Text(printable(text), style))


def say_finding(finding: Finding) -> None:
    onset = "" if finding.onset_step is None else f", from step {finding.onset_step}"
    cause = f", caused by {finding.caused_by}" if finding.caused_by else ""
    say(f"\n{finding.severity}: {finding.id} ({finding.part}){onset}{cause}", _STYLES[finding.severity])
    say(f"  {finding.evidence}")
    if finding.caused_by:
        say(f"  If it outlasts its cause: {finding.fix}", "dim")
        return
    say(f"  {finding.fix}" + f"\n  Tasks: {listed(finding.tasks)}" * bool(finding.tasks))
    for example in finding.examples:
        say(f"    {example.place}  {example.excerpt}", "dim")


def listed(tasks: Sequence[str]) -> str:
    more = len(tasks) - MAX_SHOWN_TASKS
    return ", ".join(tasks[:MAX_SHOWN_TASKS]) + f" and {more} more (--json lists all)" * (more > 0)


def with_interval(evaluation: Evaluation) -> str:
    """Of success, or without that of the total reward."""
    if evaluation.outcome is None or evaluation.outcome_interval is None:
        return "not scored"
    text = figure(evaluation.outcome, evaluation.outcome_interval)
    if evaluation.unscored:
        text += f", leaving out {evaluation.unscored} unscored"
    if evaluation.verifier_errors:
        text += f", counting as failed {evaluation.verifier_errors} that the verifier raised on"
    return text + "".join(f"  {label} {outcome:.2f}" for label, outcome in evaluation.envs.items())


def figure(mean: float, interval: Interval) -> str:
    low, high = interval
    return f"{mean:.2f}  ({low:.2f} to {high:.2f})"


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"


def with_tokens(usage: Usage) -> str:
    return f"{usage.calls:,} calls, {usage.prompt_tokens:,} tokens in and {usage.reply_tokens:,} out"
