"""Success on held-out tasks."""

import logging
from collections.abc import Sequence

from sapwood.core.episode import Episode
from sapwood.rollout.plan import evaluation_plan
from sapwood.runs.folder import RunFolder
from sapwood.runs.records import Evaluation
from sapwood.stats.intervals import wilson
from sapwood.train.agent import Agent
from sapwood.train.guards import NothingScored
from sapwood.train.stage import Stage

log = logging.getLogger(__name__)


def evaluate(name: str, stage: Stage, agent: Agent, folder: RunFolder) -> Evaluation:
    """Evaluate under `name`, unless an earlier attempt has."""
    if (episodes := folder.episodes(name)) is None:
        tasks = stage.tasks.split("test")[: stage.recipe.eval.tasks]
        if not tasks:
            return summarise([])
        log.info("Evaluating on %d held-out tasks, %s training.", len(tasks), name)
        episodes = agent.play(evaluation_plan(tasks, seed=stage.recipe.seed), stage.recipe.eval.temperature)
        if not any(episode.score for episode in episodes):
            raise NothingScored(episodes, "of the evaluation")
        folder.write_episodes(name, episodes)
    return summarise(episodes)


def summarise(episodes: Sequence[Episode]) -> Evaluation:
    successes = [episode.score.success for episode in episodes if episode.score]
    return Evaluation(
        success=sum(successes) / len(successes) if successes else None,
        interval=wilson(sum(successes), len(successes)) if successes else None,
        tasks=len(episodes),
        unscored=len(episodes) - len(successes),
    )
