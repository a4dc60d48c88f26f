"""Whether a task is sound enough to train on, as far as that can be told without a model."""

import random

from sapwood.core.digest import derive_seed
from sapwood.core.env import Move
from sapwood.core.task import Task
from sapwood.envs.checks.checker import EnvChecker
from sapwood.envs.checks.solutions import FREE_SUCCESS

WRONG_SOLUTIONS = 2  # of other tasks, that a verifier has to refuse
CANDIDATES = 20  # other tasks, among which they are looked for


async def is_solvable(checker: EnvChecker, task: Task) -> bool:
    """Whether the reference solution solves the task. Without one, or a measure of success, it passes."""
    moves = checker.reference(task)
    if not moves:
        return True
    episode = await checker.play(moves, task)
    return episode.solved or episode.has_no_success


async def has_strong_verifier(checker: EnvChecker, task: Task) -> bool:
    """Whether the task refuses doing nothing, the environment's guesses, and other tasks' solutions."""
    idle = await checker.play([], task)
    if idle.score and (idle.score.success or 0.0) >= FREE_SUCCESS:
        return False
    guesses = [[guess] for guess in checker.env.guesses()]
    for moves in [*guesses, *_wrong_solutions(checker, task)]:
        episode = await checker.play(moves, task)
        if episode.solved:
            return False
    return True


def _wrong_solutions(checker: EnvChecker, task: Task) -> list[list[Move]]:
    def answer(task: Task) -> object:
        return checker.expected(task) or checker.reference(task)

    rng = random.Random(derive_seed(task.id))
    others = rng.sample(checker.tasks, min(CANDIDATES, len(checker.tasks)))
    wrong = [checker.reference(other) for other in others if answer(other) != answer(task)]
    return list(filter(None, wrong))[:WRONG_SOLUTIONS]
