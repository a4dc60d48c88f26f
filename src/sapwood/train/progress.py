from collections.abc import Callable, Mapping
from dataclasses import dataclass

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class StepReport:
    """Given to `on_step` once a step is logged. `metrics` is its line of metrics.jsonl."""

    step: int
    steps: int
    metrics: Mapping[str, float | None]


OnStep = Callable[[StepReport], None]
