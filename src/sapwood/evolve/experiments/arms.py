"""An arm is one side of a comparison. It is scored once for each pair, which is a task or a training seed."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from sapwood.chat.endpoint import Endpoint
from sapwood.config.settings import PoolSettings
from sapwood.core.digest import derive_seed
from sapwood.core.usage import Usage, metered
from sapwood.evolve.experiments.eval_set import EvalSet, score_tasks
from sapwood.evolve.experiments.outcomes import TaskScores
from sapwood.evolve.experiments.start_point import StartPoint, open_agent_at
from sapwood.runs.archive import ArmScores
from sapwood.runs.records import Pool
from sapwood.runtime.agent import Agent
from sapwood.runtime.context import RunContext
from sapwood.runtime.models import open_agent
from sapwood.train.task_pool import choose_pool

PILOT_TASKS = 8
PILOT_SEED = -1  # no real pair has it


@dataclass
class PairCost:
    """An estimate of what one pair costs an arm."""

    seconds: float = 0.0
    endpoint_calls: float = 0.0

    @contextmanager
    def measuring(self, scale: float) -> Iterator[None]:
        """Add what the block costs, multiplied by `scale`."""
        started = time.perf_counter()
        calls_before = Endpoint.requests
        yield
        self.seconds += scale * (time.perf_counter() - started)
        self.endpoint_calls += scale * (Endpoint.requests - calls_before)


@dataclass(kw_only=True)
class FrozenArm:
    """A model that is scored as it is, so a pair is a task."""

    scoring_run: RunContext  # the arm's model and harness, in the baseline's environment
    eval_set: EvalSet
    start: StartPoint
    results: ArmScores = field(default_factory=ArmScores)
    floor: float = 0.0  # the baseline's lowest score

    def score_up_to(self, pairs: int, save: Callable[[], None]) -> None:
        """Score the first `pairs` pairs, apart from those that `results` has already."""
        tasks = self.eval_set.tasks[len(self.results.scores) : pairs]
        if not tasks:
            return
        with open_agent_at(self.start, self.scoring_run) as agent, metered(Usage()) as usage:
            scores = score_tasks(agent, tasks, "gate", self.floor)
        by_pair = [[mean] for mean in scores.means]
        self.results.add(by_pair, agent.runner.episodes_played, usage, scores.measure)
        save()

    def pilot(self) -> tuple[PairCost, TaskScores]:
        """Estimate the cost of a pair from a few tasks, whose scores do not count."""
        cost = PairCost()
        tasks = self.eval_set.tasks[:PILOT_TASKS]
        run = self.scoring_run
        # The model loads before the clock starts, as that cost does not grow with the pairs.
        with open_agent(run, run.recipe.model) as agent, cost.measuring(scale=1 / len(tasks)):
            scores = score_tasks(agent, tasks, "pilot")
        return cost, scores


@dataclass(kw_only=True)
class TrainedArm:
    """A model that trains before it is scored, so a pair is a training seed."""

    training_run: RunContext  # the arm's own recipe, with its environment and layers
    scoring_run: RunContext  # the arm's model and harness, in the baseline's environment
    eval_set: EvalSet
    steps: range
    checkpoint: Path | None
    pool: Pool | None  # the run's, if this arm's [pool] is the same
    results: ArmScores = field(default_factory=ArmScores)
    floor: float = 0.0  # the baseline's lowest score

    def score_up_to(self, pairs: int, save: Callable[[], None]) -> None:
        """Score the first `pairs` pairs, apart from those that `results` has already."""
        for pair in range(len(self.results.scores), pairs):
            self._choose_pool()
            self._score(pair)  # in a method of its own, so that its model is freed before the next loads
            save()

    def pilot(self) -> tuple[PairCost, TaskScores]:
        """Estimate the cost of a pair from one training step and a few tasks, whose scores do not count."""
        cost = PairCost()
        tasks_per_pair = min(self.scoring_run.recipe.eval.tasks, len(self.eval_set.tasks))
        tasks = self.eval_set.tasks[:PILOT_TASKS]
        self._choose_pool()
        with cost.measuring(scale=len(self.steps)):
            agent, _ = self._train(PILOT_SEED, self.steps[:1])
        with cost.measuring(scale=tasks_per_pair / len(tasks)):
            scores = score_tasks(agent, tasks, "pilot")
        return cost, scores

    def _score(self, pair: int) -> None:
        # Each pair has a sample of its own, so that an interval covers the luck of the tasks too.
        tasks = self.eval_set.sample(pair, self.scoring_run.recipe.eval.tasks)
        with metered(Usage()) as usage:
            agent, training_rollouts = self._train(pair, self.steps)
            scores = score_tasks(agent, tasks, pair, self.floor)
        rollouts = training_rollouts + agent.runner.episodes_played
        self.results.add([scores.means], rollouts, usage, scores.measure)

    def _choose_pool(self) -> None:
        """Choose the arm's pool of training tasks once for all its seeds, if it needs one."""
        run = self.training_run
        if self.pool or run.recipe.pool == PoolSettings():
            return
        with open_agent(run, run.recipe.model) as agent, metered(Usage()) as usage:
            self.pool = choose_pool(agent)
        self.results.add([], agent.runner.episodes_played, usage)  # it costs rollouts, and scores no pair

    def _train(self, pair: int, steps: range) -> tuple[Agent, int]:
        """Train with the pair's seed. Return the agent, ready to be scored, and the rollouts that it took."""
        from sapwood.train.fork import fork  # loads torch

        recipe = self.training_run.recipe
        # The seed depends on the pair and not on the arm, which is what makes the runs a pair.
        seeded = recipe.model_copy(update={"seed": derive_seed(recipe.seed, "gate", pair)})
        trained = fork(replace(self.training_run, recipe=seeded), steps, self.checkpoint, self.pool)
        return trained.in_run(self.scoring_run), trained.runner.episodes_played


Arm = FrozenArm | TrainedArm
