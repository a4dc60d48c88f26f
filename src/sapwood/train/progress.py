"""The callback that hears of each step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from sapwood.core.errors import RunError


@dataclass(frozen=True)
class StepReport:
    """A step's number and metrics, which `on_step` gets once the step is logged.

    `metrics` is its line of metrics.jsonl.
    """

    step: int
    steps: int
    metrics: Mapping[str, float | None]


OnStep = Callable[[StepReport], None]


class Pause(RunError):
    """Raised by an `OnStep`, it leaves the run with a checkpoint of that step."""

    def __init__(self) -> None:
        super().__init__("The run was paused.")
