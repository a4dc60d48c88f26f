import logging
import statistics
from collections import deque
from typing import TYPE_CHECKING, Any, Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from sapwood.cli.text import clock
from sapwood.core.text import printable

if TYPE_CHECKING:
    from sapwood.train import StepReport

_TRACKED = {"eval/": "held out", "eval/ood_": "out of domain"}  # by the prefix of their metrics


class Progress(logging.Handler):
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

    def step(self, report: "StepReport") -> None:
        reward, seconds = report.metrics["reward/mean"], report.metrics["time/step"] or 0.0
        self._recent_seconds.append(seconds)
        left = statistics.fmean(self._recent_seconds) * (report.steps - report.step)
        figure = f"reward {'none' if reward is None else f'{reward:.2f}'}"
        if report.metrics["episodes/demonstrated"] and not report.metrics["tokens/sampled"]:
            figure = f"loss {report.metrics['loss'] or 0:6.3f}"  # a demonstration's reward says nothing
        line = (
            f"step {report.step:>{len(str(report.steps))}}/{report.steps}  "
            f"{figure}  {seconds:5.2f} s/step  "
            f"{(report.metrics['tokens/flat'] or 0) / seconds:7,.0f} tokens/s  {clock(left)} left"
        )
        tracked = []
        for prefix, name in _TRACKED.items():
            success = report.metrics.get(f"{prefix}success")
            total = report.metrics.get(f"{prefix}reward")
            if success is not None:
                tracked.append(f"  {name} {success:.2f}")
            elif total is not None:
                tracked.append(f"  {name} reward {total:.2f}")
        self._console.print(Text("".join([line, *tracked])))
        if report.step == report.steps:
            self._bar.stop()
        elif self._console.is_terminal:
            self._bar.start()
            self._bar.update(ProgressBar(report.steps, report.step, width=len(line)), refresh=True)
