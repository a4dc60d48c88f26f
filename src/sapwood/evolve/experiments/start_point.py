"""The weights that an experiment starts from."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from sapwood.runs.folder import RunFolder
from sapwood.runs.records import Pool, RunAttempt
from sapwood.runtime.agent import Agent
from sapwood.runtime.context import RunContext
from sapwood.runtime.models import open_agent

MIN_STEPS_FROM_ONSET = 8
MAX_GATE_STEPS = 24  # unless the user sets them, or an onset lies further ahead


@dataclass(frozen=True)
class StartPoint:
    """The step of a run at which the arms begin. By default it is the starting model."""

    step: int = 0
    checkpoint: Path | None = None
    pool: Pool | None = None
    attempt: RunAttempt | None = None  # the run's last, whose number type the arms keep

    @classmethod
    def before(cls, step: int, folder: RunFolder) -> "StartPoint":
        """Find the last checkpoint before `step`, or else the starting model."""
        start = folder.last_intact_checkpoint(before=step)
        return cls(start, folder.checkpoints().get(start), folder.pool(), folder.last_attempt())

    def steps_to_reproduce(self, onset: int, last_step: int) -> int:
        """Return how long to train to see a fault that began at `onset`, in a run of `last_step` steps."""
        # The arms must train some way past the onset, even beyond the run's end or the usual limit.
        steps_before_onset = onset - self.step - 1
        steps_left = last_step - self.step
        return max(steps_before_onset + MIN_STEPS_FROM_ONSET, min(MAX_GATE_STEPS, steps_left))


@contextlib.contextmanager
def open_agent_at(start: StartPoint, run: RunContext) -> Iterator[Agent]:
    """Open the run's agent with the weights at `start`."""
    run = replace(run, earlier_attempt=start.attempt)
    if not start.checkpoint:
        with open_agent(run, run.recipe.model) as agent:
            yield agent
        return
    from sapwood.train.fork import fork  # loads torch

    # A fork that trains for no steps only loads the checkpoint.
    no_steps = range(start.step + 1, start.step + 1)
    yield fork(run, no_steps, start.checkpoint, start.pool).in_run(run)
