"""What a person sees. Text from models and environments is never markup or terminal codes here."""

import logging
import re
import statistics
from collections import deque
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sapwood.core.episode import Episode
from sapwood.runs.folder import RunFolder
from sapwood.train import Evaluation, StepReport, Summary

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
MAX_SHOWN_CHARACTERS = 400
MAX_SHOWN_TURNS = 12


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class Display(logging.Handler):
    """Progress and log messages on standard error: a line for each step, and in a terminal a bar too."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, soft_wrap=True)
        self._bar = Live(console=self._console, transient=True, auto_refresh=False, redirect_stdout=False)
        self._recent_seconds: deque[float] = deque(maxlen=8)
        self._logger = logging.getLogger("sapwood")

    def __enter__(self) -> Self:
        self._logger.addHandler(self)
        self._logger.setLevel(logging.INFO)
        return self

    def __exit__(self, *_: Any) -> None:
        self._bar.stop()
        self._logger.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else "dim"
        self._console.print(Text(printable(record.getMessage().rstrip()), style))

    def step(self, report: StepReport) -> None:
        reward, seconds = report.metrics["reward/mean"], report.metrics["time/step"] or 0.0
        self._recent_seconds.append(seconds)
        left = statistics.fmean(self._recent_seconds) * (report.steps - report.step)
        line = (
            f"step {report.step:>{len(str(report.steps))}}/{report.steps}  "
            f"reward {'none' if reward is None else f'{reward:.2f}'}  {seconds:5.2f} s/step  "
            f"{(report.metrics['tokens/flat'] or 0) / seconds:7,.0f} tokens/s  {_clock(left)} left"
        )
        self._console.print(Text(line))
        if report.step == report.steps:
            self._bar.stop()
        elif self._console.is_terminal:
            self._bar.start()
            self._bar.update(ProgressBar(report.steps, report.step, width=len(line)), refresh=True)


def show_summary(summary: Summary) -> None:
    console, folder = Console(), RunFolder(Path(summary.out))
    pairs = list(zip(folder.episodes("before") or (), folder.episodes("after") or (), strict=False))
    if pairs:
        improved = [pair for pair in pairs if _success(pair[0]) < _success(pair[1])]
        for name, episode in zip(("Before", "After"), (improved or pairs)[0], strict=True):
            verdict = f"success {episode.score.success:g}" if episode.score else "unscored"
            ending = episode.ending.replace("_", " ")
            title = f"\n{name} training, on task {episode.task.id}: {verdict} ({ending})"
            console.print(Text(printable(title), "bold"), _conversation(episode))
        console.print(Text(f"\nSuccess on {summary.after.tasks} held-out tasks (95% interval)", "bold"))
        console.print(
            Text(f"  before  {_with_interval(summary.before)}\n  after   {_with_interval(summary.after)}")
        )
    closing = f"\n{summary.steps} steps in {_clock(summary.seconds)}. The model is in {summary.model}"
    console.print(Text(printable(closing)), soft_wrap=True)


def _conversation(episode: Episode) -> Table:
    table = Table.grid(padding=(0, 2), pad_edge=True)
    for index, turn in enumerate(episode.turns[:MAX_SHOWN_TURNS]):
        seen = turn.observation if index else turn.observation[-1:]  # without the instructions and examples
        table.add_row(Text("env", "dim"), _excerpt("\n".join(message.text for message in seen), "dim"))
        table.add_row(Text("model", "cyan"), _excerpt(turn.reply, "cyan"))
    if len(episode.turns) > MAX_SHOWN_TURNS:
        table.add_row("", f"and {len(episode.turns) - MAX_SHOWN_TURNS} more turns")
    return table


def _excerpt(text: str, style: str) -> Text:
    return Text(printable(text[:MAX_SHOWN_CHARACTERS] + "..." * (len(text) > MAX_SHOWN_CHARACTERS)), style)


def _success(episode: Episode) -> float:
    return episode.score.success if episode.score else 0.0


def _with_interval(evaluation: Evaluation) -> str:
    if evaluation.success is None or evaluation.interval is None:
        return "not scored"
    unscored = f", leaving out {evaluation.unscored} unscored" if evaluation.unscored else ""
    low, high = evaluation.interval
    return f"{evaluation.success:.2f}  ({low:.2f} to {high:.2f}){unscored}"


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"
