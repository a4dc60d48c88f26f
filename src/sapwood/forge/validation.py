"""Running the written tasks in the environment that will train on them, each time in a new sandbox."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from sapwood.config.loader import load_recipe
from sapwood.core.heartbeat import Heartbeat
from sapwood.core.task import Task
from sapwood.envs.checks.difficulty import sort_by_difficulty
from sapwood.eval.evaluator import play_watched
from sapwood.forge.report import Dropped
from sapwood.forge.settings import ForgeSettings
from sapwood.rollout.task_order import evaluation_requests
from sapwood.runtime.lifecycle import agent_for
from sapwood.sandbox import SandboxSettings
from sapwood.tasks.terminal import Terminal

log = logging.getLogger(__name__)

# Each runs several times, so that a flaky test shows.
STUB_RUNS = 2
ORIGINAL_RUNS = 4


def solves(command: str | None, task: Task, folder: Path, sandbox: SandboxSettings | None = None) -> bool:
    """Return whether the task's tests pass after `command` has run in its workspace."""
    with contextlib.closing(Terminal(folder, sandbox)) as terminal:
        terminal.reset(task, 0)
        if command:
            terminal.bash(command)
        return terminal.verify(task).success == 1


def broken_tasks(folder: Path, sandbox: SandboxSettings) -> Iterator[Dropped]:
    """Yield the tasks whose stub passes, or whose original fails."""
    tasks = list(Terminal(folder, sandbox).tasks())
    heartbeat = Heartbeat()
    log.info("Trying the stub and the original of %d tasks.", len(tasks))
    for done, task in enumerate(tasks, 1):
        if any(solves(None, task, folder, sandbox) for _ in range(STUB_RUNS)):
            yield Dropped(task.id, "stub", "the tests pass without it")
        elif not all(solves(task.data["solution"], task, folder, sandbox) for _ in range(ORIGINAL_RUNS)):
            yield Dropped(task.id, "original", "the original fails its tests in a new sandbox")
        if heartbeat.is_due():
            log.info("%d of %d tasks tried.", done, len(tasks))


def tasks_without_signal(recipe_file: Path, settings: ForgeSettings) -> Iterator[Dropped]:
    """Yield the tasks that the solver never solves, or always. Neither gives a gradient."""
    assert settings.solver
    recipe = load_recipe(recipe_file).model_copy(update={"model": settings.solver})
    with agent_for(recipe) as agent:
        requests = evaluation_requests(
            agent.run.datasets("all"), seed=settings.seed, samples=settings.attempts
        )
        log.info("Playing %d episodes with %s.", len(requests), recipe.model.name)
        episodes = play_watched(agent, requests, recipe.rollout.temperature)
    difficulty, _ = sort_by_difficulty(episodes, settings.attempts)
    yield from (Dropped(name, "solver", "no attempt solved it") for name in difficulty.all_fail)
    yield from (Dropped(name, "solver", "every attempt solved it") for name in difficulty.all_pass)
    yield from (Dropped(name, "solver", "no attempt could be scored") for name in difficulty.unscored)
