"""Training on from a checkpoint for a few steps, in memory, to see where other settings lead."""

import logging
from pathlib import Path

from sapwood.core.errors import RunError
from sapwood.runs.records import Pool
from sapwood.runtime.context import RunContext
from sapwood.runtime.local_agent import LocalAgent
from sapwood.runtime.placement import placed_agent
from sapwood.train.algorithm import checked_algorithms, has_critic
from sapwood.train.checkpoints import restore_weights
from sapwood.train.helpers import helper_models
from sapwood.train.itinerary import Itinerary
from sapwood.train.pool import datasets_of

log = logging.getLogger(__name__)


def fork(run: RunContext, steps: range, checkpoint: Path | None, pool: Pool | None) -> LocalAgent:
    """`checkpoint` is that of the step before `steps`, or None for the recipe's own model.

    Samplers elsewhere end with the fork, so only the agent's weights and counts are of use.
    """
    algorithms = checked_algorithms(run)
    with (
        helper_models(algorithms, run),
        placed_agent(run, trains=True, has_critic=has_critic(algorithms), checkpoint=checkpoint) as agent,
    ):
        itinerary = Itinerary(algorithms, agent, datasets_of(pool, run))
        if checkpoint:
            restore_weights(checkpoint, itinerary.trainer_for(steps.start), whole=False)
        for step in steps:
            trainer = itinerary.trainer_for(step)
            try:
                trainer.learn(trainer.sample(step))
            except RunError as error:
                if not trainer.learners.are_diverging:
                    raise
                log.warning("%s This fork is scored as it stands.", error)  # to diverge is a result
                break
        itinerary.leave()
    return agent
