"""What both trainers share: the example's recipe and reward file, the questions, and their order."""

import json
import runpy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from sapwood.config.loader import load_recipe
from sapwood.config.settings import Recipe
from sapwood.core.digest import digest
from sapwood.core.task import Task, sample_tasks
from sapwood.rollout.task_order import shuffled_index

EXAMPLE = Path(__file__).parents[2] / "examples" / "gsm8k"
RECIPE = EXAMPLE / "recipe.toml"

Chat = list[dict[str, str]]


@dataclass(frozen=True)
class Job:
    """One seed of the job, on GSM8K's two files."""

    train_file: Path
    test_file: Path
    seed: int
    steps: int

    @property
    def recipe(self) -> Recipe:
        return load_recipe(RECIPE, {"seed": self.seed, "steps": self.steps}).resolved()

    def training_tasks(self) -> list[Task]:
        return _read(self.train_file, "")

    def tasks_in_order(self) -> list[Task]:
        """Return the tasks that the seed trains on, in Sapwood's order."""
        tasks = self.training_tasks()
        count = self.steps * self.recipe.algorithm.tasks_per_step
        return [tasks[shuffled_index(self.seed, position, len(tasks))] for position in range(count)]

    def held_out_tasks(self) -> list[Task]:
        return sample_tasks(_read(self.test_file, "test/"), self.recipe.eval.tasks)

    def prompts(self, tasks: Sequence[Task]) -> list[Chat]:
        system = {"role": "system", "content": self.recipe.harness.instructions}
        return [[system, {"role": "user", "content": task.data["question"]}] for task in tasks]


@dataclass(frozen=True)
class Training:
    """What a trainer did, with a value for each step."""

    rewards: dict[str, list[float]]  # each function's mean over the step's rollouts
    step_seconds: list[float]
    prompts: list[str]  # see `prompts_digest`


def reward_functions() -> dict[str, Callable[..., list[float]]]:
    functions = runpy.run_path(str(EXAMPLE / "rewards.py"))["reward_funcs"]
    return {function.__name__: function for function in functions}


def prompts_digest(prompt_ids: Iterable[Sequence[int]]) -> str:
    """Hash the tokens that a step's rollouts started from, to prove that both trainers had the same."""
    return digest(sorted(list(ids) for ids in prompt_ids))


def _read(path: Path, prefix: str) -> list[Task]:
    lines = path.read_text(encoding="utf-8").strip().split("\n")
    return [Task(f"{prefix}{number}", json.loads(line)) for number, line in enumerate(lines, 1)]
