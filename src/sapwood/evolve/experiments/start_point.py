"""The weights that an experiment starts from."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sapwood.runs.folder import RunFolder
from sapwood.runs.records import Pool
from sapwood.runtime.agent import Agent
from sapwood.runtime.context import RunContext
from sapwood.runtime.models import open_agent

FEWEST_STEPS, MOST_STEPS = 8, 24


@dataclass(frozen=True)
class StartPoint:
    """Where in a run the arms begin."""

    step: int = 0
    checkpoint: Path | None = None
    pool: Pool | None = None

    @classmethod
    def before(cls, step: int, folder: RunFolder) -> "StartPoint":
        """The last checkpoint before `step`, or the starting model."""
        start = folder.last_intact_checkpoint(before=step)
        return cls(start, folder.checkpoints().get(start), folder.pool())

    def steps_past(self, onset: int, last: int) -> int:
        """How long to train, to see a fault that began at `onset` in a run that goes on to `last`."""
        return max(onset - self.step + FEWEST_STEPS - 1, min(MOST_STEPS, last - self.step))


@contextlib.contextmanager
def agent_at(origin: StartPoint, run: RunContext) -> Iterator[Agent]:
    if not origin.checkpoint:
        with open_agent(run, run.recipe.model) as agent:
            yield agent
        return
    from sapwood.train.fork import fork  # loads torch

    no_steps = range(origin.step + 1, origin.step + 1)
    yield fork(run, no_steps, origin.checkpoint, origin.pool).in_run(run)
