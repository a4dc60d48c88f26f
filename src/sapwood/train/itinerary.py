"""A run's way through its stages. Only the present one has a trainer."""

import logging
from collections.abc import Sequence

from sapwood.rollout.task_order import TaskDataset
from sapwood.runtime.local_agent import LocalAgent
from sapwood.train.algorithm import Algorithm
from sapwood.train.sources import MakeSource, own_play
from sapwood.train.trainer import Trainer

log = logging.getLogger(__name__)


class Itinerary:
    def __init__(
        self,
        algorithms: Sequence[Algorithm],
        agent: LocalAgent,
        datasets: Sequence[TaskDataset],
        make_source: MakeSource = own_play,
    ) -> None:
        self._make_supply = make_source
        self._algorithms, self._agent, self._datasets = algorithms, agent, datasets
        self.trainer: Trainer | None = None

    def trainer_for(self, step: int) -> Trainer:
        return self.enter(next(a.stage.index for a in self._algorithms if step in a.stage.steps))

    def enter(self, index: int) -> Trainer:
        if self.trainer and self.trainer.stage.index == index:
            return self.trainer
        self.leave()
        algorithm = next(algorithm for algorithm in self._algorithms if algorithm.stage.index == index)
        self.trainer, steps = (
            Trainer(algorithm, self._agent, self._datasets, self._make_supply),
            algorithm.stage.steps,
        )
        if len(self._algorithms) > 1:
            log.info("Steps %d to %d: %s.", steps[0], steps[-1], algorithm.settings.label)
        if self.trainer.warmup_steps >= len(steps):
            log.warning("The critic's warm-up takes all %d steps, so the policy will not learn.", len(steps))
        return self.trainer

    def leave(self) -> None:
        """End the play that is still going on, and free the stage's memory."""
        if self.trainer:
            self._agent.run.wait(self.trainer.supply.close())
        self.trainer = None
        for policy in (self._agent.policy, *self._agent.role_policies.policies.values()):
            policy.reference = {}
