"""One side of a comparison. It gives a score for each unit: a task, or a training seed."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from sapwood.chat.endpoint import Endpoint
from sapwood.config.settings import PoolSettings
from sapwood.core.digest import derive_seed
from sapwood.core.task import Task
from sapwood.core.usage import Usage, metered
from sapwood.evolve.experiments.harness_failures import play_with_penalty
from sapwood.evolve.experiments.outcomes import Tries, measure_of
from sapwood.evolve.experiments.start_point import StartPoint, agent_at
from sapwood.rollout.outcomes import attempts_by_task
from sapwood.rollout.task_order import TaskDataset, evaluation_requests
from sapwood.runs.archive import ArmScores
from sapwood.runs.records import Pool
from sapwood.runtime.agent import Agent
from sapwood.runtime.checks import require_split
from sapwood.runtime.context import RunContext
from sapwood.runtime.models import open_agent
from sapwood.train.pool import choose_pool

PILOT_TASKS = 8

EnvTask = tuple[str, Task]  # with the label of its environment


@dataclass
class Cost:
    seconds: float = 0.0
    calls: float = 0.0  # of endpoints

    @contextmanager
    def adding(self, times: float) -> Iterator[None]:
        started, calls = time.perf_counter(), Endpoint.requests
        yield
        self.seconds += times * (time.perf_counter() - started)
        self.calls += times * (Endpoint.requests - calls)


def scoring_split(run: RunContext) -> str:
    """The test split is kept for the end. Without validation tasks, the dev ones serve."""
    return "validation" if all(loaded_env.tasks.split("validation") for loaded_env in run.envs) else "dev"


@dataclass(frozen=True)
class EvalSet:
    """The tasks that every arm is scored on, in a random order."""

    tasks: Sequence[EnvTask]
    seed: int

    @classmethod
    def of(cls, baseline: RunContext) -> "EvalSet":
        require_split(baseline.envs, split := scoring_split(baseline), " or validation")
        tasks = [(dataset.env, task) for dataset in baseline.datasets(split) for task in dataset.tasks]
        seed = derive_seed(baseline.recipe.seed, "gate")
        return cls(random.Random(seed).sample(tasks, len(tasks)), seed)

    def paper(self, number: int, size: int) -> list[EnvTask]:
        """Each pair of training runs sits its own, so that an interval covers the luck of the tasks too."""
        return random.Random(derive_seed(self.seed, number)).sample(self.tasks, min(size, len(self.tasks)))


@dataclass
class FrozenArm:
    """A model as it is. `run` has the arm's model and harness, and the baseline's environment."""

    run: RunContext
    exam: EvalSet
    origin: StartPoint
    sheet: ArmScores = field(default_factory=ArmScores)
    floor: float = 0.0  # the baseline's lowest score

    def score_up_to(self, units: int, save: Callable[[], None]) -> None:
        if tasks := self.exam.tasks[len(self.sheet.scores) : units]:
            with agent_at(self.origin, self.run) as agent, metered(Usage()) as usage:
                tries = score_tasks(agent, tasks, "gate", self.floor)
            self.sheet.add(
                [[score] for score in tries.means], agent.runner.episodes_played, usage, tries.measure
            )
            save()

    def pilot(self) -> tuple[Cost, Tries]:
        """What a unit costs, from a little play that is not counted."""
        cost, tasks = Cost(), self.exam.tasks[:PILOT_TASKS]
        with open_agent(self.run, self.run.recipe.model) as agent, cost.adding(1 / len(tasks)):
            tries = score_tasks(agent, tasks, "pilot")
        return cost, tries


@dataclass
class TrainedArm:
    """It trains in its `own` venue, and is then scored in `run` as a frozen arm is."""

    run: RunContext
    exam: EvalSet
    own: RunContext
    steps: range
    checkpoint: Path | None
    pool: Pool | None  # the run's, if this arm's [pool] is the same
    sheet: ArmScores = field(default_factory=ArmScores)
    floor: float = 0.0  # the baseline's lowest score

    def score_up_to(self, units: int, save: Callable[[], None]) -> None:
        for unit in range(len(self.sheet.scores), units):
            self._choose_pool()
            self._score(unit)  # whose model is freed before the next is loaded
            save()

    def pilot(self) -> tuple[Cost, Tries]:
        cost = Cost()
        size = len(self.exam.paper(0, self.run.recipe.eval.tasks))
        self._choose_pool()
        with cost.adding(len(self.steps)):
            agent, _ = self._train(-1, self.steps[:1])
        with cost.adding(size / len(tasks := self.exam.tasks[:PILOT_TASKS])):
            tries = score_tasks(agent, tasks, "pilot")
        return cost, tries

    def _score(self, unit: int) -> None:
        with metered(Usage()) as usage:
            agent, trained_on = self._train(unit, self.steps)
            tries = score_tasks(agent, self.exam.paper(unit, self.run.recipe.eval.tasks), unit, self.floor)
        self.sheet.add([tries.means], trained_on + agent.runner.episodes_played, usage, tries.measure)

    def _choose_pool(self) -> None:
        if not self.pool and self.own.recipe.pool != PoolSettings():
            with open_agent(self.own, self.own.recipe.model) as agent, metered(Usage()) as usage:
                self.pool = choose_pool(agent)
            self.sheet.add([], agent.runner.episodes_played, usage)

    def _train(self, unit: int, steps: range) -> tuple[Agent, int]:
        """With the episodes that it took."""
        from sapwood.train.fork import fork  # loads torch

        seeded = self.own.recipe.model_copy(update={"seed": derive_seed(self.own.recipe.seed, "gate", unit)})
        trained = fork(replace(self.own, recipe=seeded), steps, self.checkpoint, self.pool)
        return trained.in_run(self.run), trained.runner.episodes_played


Arm = FrozenArm | TrainedArm


def score_tasks(agent: Agent, dealt: Sequence[EnvTask], draw: str | int, floor: float = 0.0) -> Tries:
    """`floor` is the lowest score of the arms that it is compared with."""
    recipe = agent.run.recipe
    datasets = [TaskDataset([task for env, task in dealt if env == label], label) for label in dict(dealt)]
    plan = evaluation_requests(datasets, seed=derive_seed(recipe.seed, draw), samples=recipe.eval.samples)
    episodes = play_with_penalty(agent, plan, recipe.eval.sampling_temperature, floor)
    attempts = attempts_by_task(episodes, lambda episode: episode.outcome)
    return Tries([attempts.get(task.name_in(env), []) for env, task in dealt], measure_of(episodes))
