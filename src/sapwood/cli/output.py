"""Printing and formatting for the terminal. Text from users, models and logs is never markup here."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from sapwood.core.finding import Finding
from sapwood.core.text import printable
from sapwood.core.usage import Usage
from sapwood.runs.evaluations import Evaluation, Gain
from sapwood.stats.intervals import Interval

MAX_SHOWN_TASKS = 12
NO_SUCCESS = "No reward function is known to judge correctness. For a success rate, name one in env.success."
_STYLES = {"critical": "bold red", "warning": "yellow", "info": ""}


def echo(text: str = "", style: str = "") -> None:
    """Print a line on standard output, with any terminal codes in it escaped."""
    Console(soft_wrap=True).print(Text(printable(text), style))


def show_finding(finding: Finding) -> None:
    headline = f"\n{finding.severity}: {finding.id} ({finding.part})"
    if finding.onset_step is not None:
        headline += f", from step {finding.onset_step}"
    if finding.caused_by:
        headline += f", caused by {finding.caused_by}"
    echo(headline, _STYLES[finding.severity])
    echo(f"  {finding.evidence}")
    if finding.caused_by:
        echo(f"  If it outlasts its cause: {finding.fix}", "dim")
        return
    echo(f"  {finding.fix}")
    if finding.tasks:
        echo(f"  Tasks: {format_list(finding.tasks)}")
    for example in finding.examples:
        echo(f"    {example.place}  {example.excerpt}", "dim")


def format_list(names: Sequence[str]) -> str:
    """Join the first few names, and count the rest."""
    text = ", ".join(names[:MAX_SHOWN_TASKS])
    if len(names) > MAX_SHOWN_TASKS:
        text += f" and {len(names) - MAX_SHOWN_TASKS} more (--json lists all)"
    return text


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def format_outcome(evaluation: Evaluation) -> str:
    """Give an evaluation's success, or else its total reward, with the interval and what it leaves out."""
    if evaluation.outcome is None or evaluation.outcome_interval is None:
        return "not scored"
    text = format_mean(evaluation.outcome, evaluation.outcome_interval)
    if evaluation.unscored:
        text += f", leaving out {evaluation.unscored} unscored"
    if evaluation.verifier_errors:
        text += f", counting as failed {evaluation.verifier_errors} that the verifier raised on"
    for label, outcome in evaluation.envs.items():
        text += f"  {label} {outcome:.2f}"
    return text


def format_mean(mean: float, interval: Interval) -> str:
    low, high = interval
    return f"{mean:.2f}  ({low:.2f} to {high:.2f})"


def format_gain(gain: Gain) -> str:
    low, high = gain.interval
    return f"{gain.mean:+.2f}  ({low:+.2f} to {high:+.2f})"


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"


def format_usage(usage: Usage) -> str:
    return f"{usage.calls:,} calls, {usage.prompt_tokens:,} tokens in and {usage.reply_tokens:,} out"
