"""Playing an evaluation, with word of its progress, and a stop if nothing gets a score."""

import logging
from collections.abc import Sequence

from sapwood.core.episode import Episode
from sapwood.core.heartbeat import Heartbeat
from sapwood.core.metrics import Metrics
from sapwood.eval.scores import summarise
from sapwood.rollout.outcomes import NothingScored
from sapwood.rollout.task_order import RolloutRequest, TaskDataset, evaluation_requests
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.folder import RunFolder
from sapwood.runtime.agent import Agent
from sapwood.runtime.answers import with_answers

log = logging.getLogger(__name__)

MAX_FAILURES_IN_A_ROW = 50


class Evaluator:
    def __init__(self, agent: Agent, folder: RunFolder) -> None:
        self._run, self._agent, self._folder = agent.run, agent, folder
        self._settings = agent.run.recipe.eval

    def held_out(self, name: str) -> Evaluation:
        return summarise(self.episodes(name, self._run.eval_datasets()))

    def out_of_domain(self, name: str) -> Evaluation | None:
        datasets = self._run.ood_datasets()
        return summarise(self.episodes(f"{name}-ood", datasets)) if datasets else None

    def episodes(self, name: str, datasets: Sequence[TaskDataset]) -> list[Episode]:
        """Play them, and store them under `name`, unless an earlier attempt has."""
        if (episodes := self._folder.episodes(name)) is not None:
            return episodes
        if not (plan := self._plan(datasets)):
            return []
        log.info("Evaluating on %d tasks (%s).", len(plan) // self._settings.samples, name)
        finished: list[Episode] = []
        try:
            episodes = play_watched(self._agent, plan, self._settings.sampling_temperature, finished)
        except (KeyboardInterrupt, NothingScored):
            if finished:
                self._folder.write_episodes(f"{name}-unfinished", list(finished))
            raise
        self._folder.write_episodes(name, with_answers(self._run, episodes))
        return episodes

    def track(self, step: int) -> Metrics:
        """Every `eval.every` steps. An outage here leaves a gap in the curve, and does not stop the run."""
        if not self._settings.every or step % self._settings.every:
            return {}
        sets = {"eval/": self._run.eval_datasets(), "eval/ood_": self._run.ood_datasets()}
        metrics = Metrics()
        for prefix, datasets in sets.items():
            if datasets:
                evaluation = summarise(
                    self._agent.play(self._plan(datasets), self._settings.sampling_temperature)
                )
                metrics[f"{prefix}success"] = evaluation.success
                metrics[f"{prefix}reward"] = evaluation.reward
                for name, mean in evaluation.rewards.items():
                    metrics[f"{prefix}rewards/{name}/mean"] = mean
        return metrics

    def _plan(self, datasets: Sequence[TaskDataset]) -> list[RolloutRequest]:
        return evaluation_requests(datasets, seed=self._run.recipe.seed, samples=self._settings.samples)


def play_watched(
    agent: Agent, plan: Sequence[RolloutRequest], temperature: float, finished: list[Episode] | None = None
) -> list[Episode]:
    """`finished` gets each episode as it ends, so that an interruption does not lose them."""
    finished = [] if finished is None else finished
    heartbeat = Heartbeat()

    def watch(episode: Episode) -> None:
        finished.append(episode)
        recent = finished[-MAX_FAILURES_IN_A_ROW:]
        if len(recent) == MAX_FAILURES_IN_A_ROW and all(map(_has_failed, recent)):
            raise NothingScored(recent, f"of the last {len(recent)}")
        if heartbeat.is_due():
            log.info("%d of %d episodes played.", len(finished), len(plan))

    episodes = agent.play(plan, temperature, watch)
    if not any(episode.score for episode in episodes):
        raise NothingScored(episodes, "of the evaluation")
    return episodes


def _has_failed(episode: Episode) -> bool:
    """In its environment or its verifier, and not for want of room."""
    is_of_verifier = episode.failure is not None and episode.failure.part == "verifier"
    return episode.ending == "failure" or is_of_verifier
