"""The validation tasks that candidates are compared on, and scoring an agent on tasks."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.core.digest import derive_seed
from sapwood.core.errors import InputError
from sapwood.core.task import Task
from sapwood.evolve.experiments.harness_failures import play_with_penalty
from sapwood.evolve.experiments.outcomes import TaskScores, measure_of
from sapwood.rollout.outcomes import attempts_by_task
from sapwood.rollout.task_order import TaskDataset, evaluation_requests
from sapwood.runtime.agent import Agent
from sapwood.runtime.checks import require_split
from sapwood.runtime.context import RunContext

EnvTask = tuple[str, Task]  # the label of an environment, and one of its tasks


@dataclass(frozen=True)
class EvalSet:
    """The tasks that every arm is scored on, in a random order."""

    tasks: Sequence[EnvTask]
    seed: int

    @classmethod
    def of(cls, baseline: RunContext) -> "EvalSet":
        split = scoring_split(baseline)
        require_split(baseline.envs, split, " or validation")
        tasks = [(dataset.env, task) for dataset in baseline.datasets(split) for task in dataset.tasks]
        seed = derive_seed(baseline.recipe.seed, "gate")
        # A frozen arm plays them from the front and may stop early, so any prefix must be a fair sample.
        return cls(random.Random(seed).sample(tasks, len(tasks)), seed)

    def sample(self, number: int, size: int) -> list[EnvTask]:
        """Draw up to `size` tasks. The same `number` always gives the same ones."""
        rng = random.Random(derive_seed(self.seed, number))
        return rng.sample(self.tasks, min(size, len(self.tasks)))


def checked_eval_set(run: RunContext, *, trained: bool) -> EvalSet:
    """Return the run's evaluation set, or raise `InputError` if the gate could not use it."""
    eval_set = EvalSet.of(run)
    if len(eval_set.tasks) < 2 or (trained and not run.recipe.eval.tasks):
        raise InputError(
            "The gate needs held-out tasks. Add some to the validation split, and set eval.tasks."
        )
    return eval_set


def scoring_split(run: RunContext) -> str:
    """Name the split that the gate scores on. It is never the test split, which is kept for the end."""
    has_validation = all(loaded_env.tasks.split("validation") for loaded_env in run.envs)
    return "validation" if has_validation else "dev"


def score_tasks(
    agent: Agent, tasks: Sequence[EnvTask], seed_key: str | int, floor: float = 0.0
) -> TaskScores:
    """Play each task `eval.samples` times. Agents that are given the same `seed_key` get the same seeds.

    `floor` is the lowest score of the arms that the agent is compared with.
    """
    recipe = agent.run.recipe
    by_env: dict[str, list[Task]] = {}
    for env, task in tasks:
        by_env.setdefault(env, []).append(task)
    datasets = [TaskDataset(env_tasks, env) for env, env_tasks in by_env.items()]

    seed = derive_seed(recipe.seed, seed_key)
    requests = evaluation_requests(datasets, seed=seed, samples=recipe.eval.samples)
    episodes = play_with_penalty(agent, requests, recipe.eval.sampling_temperature, floor)
    attempts = attempts_by_task(episodes, lambda episode: episode.outcome)
    return TaskScores([attempts.get(task.name_in(env), []) for env, task in tasks], measure_of(episodes))
