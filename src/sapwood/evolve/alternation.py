"""Training and searching in turn: the run pauses at each stop, and goes on with the winner."""

import contextlib
import logging

from sapwood.config.loader import amended
from sapwood.config.settings import PoolSettings, Recipe
from sapwood.eval.evaluator import Evaluator
from sapwood.evolve.collapse_monitor import CollapseMonitor, Undone
from sapwood.evolve.experiments.start_point import StartPoint
from sapwood.evolve.harnesses.population import Declined
from sapwood.evolve.search import Search
from sapwood.evolve.worlds.repair import repair
from sapwood.runs.archive import RUN
from sapwood.runs.folder import RunFolder, write_recipe
from sapwood.runs.records import Summary
from sapwood.runtime.lifecycle import agent_for
from sapwood.train.grader import forget_other_graders
from sapwood.train.pool import choose_pool
from sapwood.train.progress import OnStep, Pause, StepReport

log = logging.getLogger(__name__)

_UNMEASURED = {"eval.tasks": 0, "eval.every": 0}


def alternate(search: Search, recipe: Recipe, folder: RunFolder, on_step: OnStep | None) -> Summary:
    """`folder` is the evolution's. The held-out tasks are not played until the last search is over."""
    watch = CollapseMonitor(search, RunFolder(folder.path / RUN))
    watch.finish_undoing()
    while True:
        write_recipe(folder.winner, search.winner)
        with contextlib.suppress(Undone):
            return _to_the_end(search, recipe, folder, watch, on_step)


def _to_the_end(
    search: Search, recipe: Recipe, folder: RunFolder, watch: CollapseMonitor, on_step: OnStep | None
) -> Summary:
    run, stops = RunFolder(folder.path / RUN), search.budget.stops
    same_tasks = not recipe.evolve.repairs
    improve = _search_at if same_tasks else _repair_at
    for stop in stops:
        if (done := run.last_intact_checkpoint()) < stop:
            with contextlib.suppress(Pause):
                unmeasured = amended(search.winner, _UNMEASURED)
                watch.train(unmeasured, _pausing_at(stop, on_step), same_tasks=same_tasks)
        if done > stop or run.episodes_path("before").exists():
            continue
        watch.check()
        improve(stop, search, run)
        write_recipe(folder.winner, search.winner)
        if run.holds_run:
            run.roll_back(stop, search.winner)
        elif search.winner.pool != recipe.pool:
            run.write_pool(None)
    if same_tasks and (search.winner.harness, search.winner.model) != (recipe.harness, recipe.model):
        _evaluate_before(run, recipe)
    return watch.train(search.winner, on_step, same_tasks=same_tasks)


def _search_at(stop: int, search: Search, run: RunFolder) -> None:
    if any(one.step == stop for one, _ in search.archive.lineage):
        return
    if not (run.holds_run or run.pool()):
        _choose_pool(run, search.budget.recipe)
    try:
        search.run(StartPoint.before(stop + 1, run), search.budget.horizon(stop))
    except Declined as reason:  # training may yet bring rewards within reach
        log.warning("%s", reason)


def _repair_at(stop: int, search: Search, run: RunFolder) -> None:
    """By the episodes since the last stop."""
    last = stop - search.budget.stops.step
    paths = [path for step, path in run.step_episodes().items() if last < step <= stop]
    played = [one for path in paths for one in run.episodes(path.stem) or () if one.kind == "play"]
    repair(search, stop, played)


def _choose_pool(run: RunFolder, recipe: Recipe) -> None:
    """Once, for the run and for every arm at the gate."""
    if recipe.pool != PoolSettings():
        with agent_for(recipe) as agent:
            run.write_pool(choose_pool(agent))


def _evaluate_before(run: RunFolder, recipe: Recipe) -> None:
    """By the recipe as it was given. The run would do it in the winner's harness."""
    with agent_for(recipe) as agent:
        forget_other_graders(run, agent.run)
        evaluator = Evaluator(agent, run)
        evaluator.held_out("before")
        evaluator.out_of_domain("before")


def _pausing_at(stop: int, on_step: OnStep | None) -> OnStep:
    def watch(report: StepReport) -> None:
        if on_step:
            on_step(report)
        if report.step >= stop:
            raise Pause

    return watch
