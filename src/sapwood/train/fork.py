"""A trial run: training from a checkpoint for a few steps, in memory, to see where other settings lead."""

import logging
from pathlib import Path

from sapwood.core.errors import RunError
from sapwood.runs.records import Pool
from sapwood.runtime.context import RunContext
from sapwood.runtime.local_agent import LocalAgent
from sapwood.train.callbacks import LoopCallbacks
from sapwood.train.checkpoints import restore_weights
from sapwood.train.loop import train_loop
from sapwood.train.models import open_for_training
from sapwood.train.preflight import checked_methods
from sapwood.train.state import TrainState, method_at
from sapwood.train.task_pool import datasets_of

log = logging.getLogger(__name__)


def fork(run: RunContext, steps: range, checkpoint: Path | None, pool: Pool | None) -> LocalAgent:
    """Take `steps` from the checkpoint of the step before them, or without one from the recipe's model.

    Samplers elsewhere end with the fork, so only the agent's weights and counts are of use.
    """
    methods = checked_methods(run)
    with open_for_training(run, methods, checkpoint) as agent:
        state = TrainState(agent, methods, datasets_of(pool, run), first=method_at(steps.start, methods))
        if checkpoint:
            restore_weights(checkpoint, state, strict=False)
        try:
            train_loop(state, steps, LoopCallbacks())
        except RunError as error:
            if not state.learner.is_diverging:
                raise
            log.warning("%s This fork is scored as it stands.", error)  # to diverge is a result
        state.close()
    return agent
