"""Whether a task is sound enough to train on, as far as that can be told without a model."""

import random

from sapwood.core.digest import derive_seed
from sapwood.core.env import Move
from sapwood.core.task import Task
from sapwood.envs.checks.checker import EnvChecker
from sapwood.envs.checks.solutions import FREE_SUCCESS

WRONG_SOLUTIONS = 2
CANDIDATES = 20


async def is_solvable(checker: EnvChecker, task: Task) -> bool:
    """A task with no reference solution, or with no measure of success, is given the benefit of the doubt."""
    if not (moves := checker.reference(task)):
        return True
    played = await checker.play(moves, task)
    return played.solved or played.has_no_success


async def has_strong_verifier(checker: EnvChecker, task: Task) -> bool:
    """Whether it refuses doing nothing, the environment's guesses, and the solutions of other tasks."""
    idle = await checker.play([], task)
    if idle.score and (idle.score.success or 0.0) >= FREE_SUCCESS:
        return False
    for moves in [*([guess] for guess in checker.env.guesses()), *_wrong_solutions(checker, task)]:
        if (await checker.play(moves, task)).solved:
            return False
    return True


def _wrong_solutions(checker: EnvChecker, task: Task) -> list[list[Move]]:
    def answer(task: Task) -> object:
        return checker.expected(task) or checker.reference(task)

    others = random.Random(derive_seed(task.id)).sample(checker.tasks, min(CANDIDATES, len(checker.tasks)))
    wrong = [checker.reference(other) for other in others if answer(other) != answer(task)]
    return list(filter(None, wrong))[:WRONG_SOLUTIONS]
