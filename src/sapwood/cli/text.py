"""Text from users, models and environments is never markup or terminal codes here."""

import re

from rich.console import Console
from rich.text import Text

from sapwood.train import Evaluation

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str = "", style: str = "") -> None:
    Console(soft_wrap=True).print(Text(printable(text), style))


def with_interval(evaluation: Evaluation) -> str:
    if evaluation.success is None or evaluation.interval is None:
        return "not scored"
    unscored = f", leaving out {evaluation.unscored} unscored" if evaluation.unscored else ""
    low, high = evaluation.interval
    envs = "".join(f"  {label} {success:.2f}" for label, success in evaluation.envs.items())
    return f"{evaluation.success:.2f}  ({low:.2f} to {high:.2f}){unscored}{envs}"


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"
