"""Whether a task is sound enough to train on, as far as that can be told without a model."""

import random

from sapwood.core.digest import derive_seed
from sapwood.core.env import Move
from sapwood.core.task import Task
from sapwood.envs.checks.solutions import FREE_SUCCESS
from sapwood.envs.checks.survey import Survey

WRONG_SOLUTIONS = 2
CANDIDATES = 20


async def is_solvable(survey: Survey, task: Task) -> bool:
    """A task with no reference solution, or with no measure of success, is given the benefit of the doubt."""
    if not (moves := survey.reference(task)):
        return True
    played = await survey.play(moves, task)
    return played.solved or played.has_no_success


async def has_strong_verifier(survey: Survey, task: Task) -> bool:
    """Whether it refuses doing nothing, the environment's guesses, and the solutions of other tasks."""
    idle = await survey.play([], task)
    if idle.score and (idle.score.success or 0.0) >= FREE_SUCCESS:
        return False
    for moves in [*([guess] for guess in survey.env.guesses()), *_wrong_solutions(survey, task)]:
        if (await survey.play(moves, task)).solved:
            return False
    return True


def _wrong_solutions(survey: Survey, task: Task) -> list[list[Move]]:
    def answer(task: Task) -> object:
        return survey.expected(task) or survey.reference(task)

    others = random.Random(derive_seed(task.id)).sample(survey.tasks, min(CANDIDATES, len(survey.tasks)))
    wrong = [survey.reference(other) for other in others if answer(other) != answer(task)]
    return list(filter(None, wrong))[:WRONG_SOLUTIONS]
