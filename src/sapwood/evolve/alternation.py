"""Training and searching in turn: the run pauses for each search, and goes on with the winner."""

import contextlib
import logging

from sapwood.config.loader import amended
from sapwood.config.settings import PoolSettings, Recipe
from sapwood.eval.evaluator import Evaluator
from sapwood.evolve.collapse_monitor import ChangeUndone, CollapseMonitor
from sapwood.evolve.experiments.start_point import StartPoint
from sapwood.evolve.harnesses.population import SearchDeclined
from sapwood.evolve.search import RecipeSearch
from sapwood.evolve.worlds.repair import repair_world
from sapwood.runs.archive import RUN
from sapwood.runs.folder import RunFolder, write_recipe
from sapwood.runs.records import Summary
from sapwood.runtime.lifecycle import agent_for
from sapwood.train.grader_changes import supersede_if_grader_changed
from sapwood.train.progress import OnStep, Pause, StepReport
from sapwood.train.task_pool import choose_pool

log = logging.getLogger(__name__)

# The held-out tasks are not played until the last search is over.
_WITHOUT_EVALUATION = {"eval.tasks": 0, "eval.every": 0}


def train_and_search(
    search: RecipeSearch, recipe: Recipe, evolution_folder: RunFolder, on_step: OnStep | None
) -> Summary:
    """Train to the last step, with a search before the first and after every `evolve.every`."""
    monitor = CollapseMonitor(search, RunFolder(evolution_folder.path / RUN))
    monitor.finish_undoing()

    # Undoing a change rolls the run back, and the loop then starts again from that checkpoint.
    while True:
        write_recipe(evolution_folder.winner, search.winner)
        with contextlib.suppress(ChangeUndone):
            return _run_to_the_end(search, recipe, evolution_folder, monitor, on_step)


def _run_to_the_end(
    search: RecipeSearch,
    recipe: Recipe,
    evolution_folder: RunFolder,
    monitor: CollapseMonitor,
    on_step: OnStep | None,
) -> Summary:
    run_folder = RunFolder(evolution_folder.path / RUN)
    repairs = recipe.evolve.repairs  # a repair changes the tasks, which a resume would otherwise refuse
    for search_step in search.budget.search_steps:
        steps_done = run_folder.last_intact_checkpoint()
        # Train up to this search.
        if steps_done < search_step:
            unevaluated = amended(search.winner, _WITHOUT_EVALUATION)
            with contextlib.suppress(Pause):
                monitor.train(unevaluated, _pausing_at(search_step, on_step), same_tasks=not repairs)
        # After a resume this search may lie in the past, or the held-out tasks may have been played.
        if steps_done > search_step or run_folder.episodes_path("before").exists():
            continue

        # The search must not build on a provisional change that has collapsed.
        monitor.check()
        if repairs:
            _repair_at(search_step, search, run_folder)
        else:
            _search_at(search_step, search, run_folder)

        write_recipe(evolution_folder.winner, search.winner)
        # Hand the winner to the run. No step is lost here, as the run stands at `search_step`.
        if run_folder.holds_run:
            run_folder.roll_back(search_step, search.winner)
        elif search.winner.pool != recipe.pool:
            run_folder.write_pool(None)  # it was chosen under other settings, so the run chooses again

    winner = search.winner
    if not repairs and (winner.harness, winner.model) != (recipe.harness, recipe.model):
        _evaluate_before(run_folder, recipe)
    return monitor.train(winner, on_step, same_tasks=not repairs)


def _search_at(step: int, search: RecipeSearch, run_folder: RunFolder) -> None:
    # A search that found its winner before an interruption is not run again.
    has_winner = any(past.step == step for past, _ in search.archive.lineage)
    if has_winner:
        return
    if not run_folder.holds_run and not run_folder.pool():
        _choose_pool(run_folder, search.budget.recipe)
    try:
        search.run_rounds(StartPoint.before(step + 1, run_folder), search.budget.gate_steps(step))
    except SearchDeclined as reason:  # training may yet bring rewards within reach
        log.warning("%s", reason)


def _repair_at(step: int, search: RecipeSearch, run_folder: RunFolder) -> None:
    """Repair the world, with the training episodes since the last repair as evidence."""
    last_repair = step - search.budget.search_steps.step
    paths = [path for number, path in run_folder.step_episodes().items() if last_repair < number <= step]
    episodes = [episode for path in paths for episode in run_folder.episodes(path.stem) or ()]
    repair_world(search, step, [episode for episode in episodes if episode.kind == "play"])


def _choose_pool(run_folder: RunFolder, recipe: Recipe) -> None:
    """Choose the pool of training tasks once, for the run and for every arm at the gate."""
    if recipe.pool != PoolSettings():
        with agent_for(recipe) as agent:
            run_folder.write_pool(choose_pool(agent))


def _evaluate_before(run_folder: RunFolder, recipe: Recipe) -> None:
    """Score the starting model in the recipe as it was given. The run would use the winner's harness."""
    with agent_for(recipe) as agent:
        supersede_if_grader_changed(run_folder, agent.run)
        evaluator = Evaluator(agent, run_folder)
        evaluator.held_out("before")
        evaluator.out_of_domain("before")


def _pausing_at(last_step: int, on_step: OnStep | None) -> OnStep:
    def report_and_pause(report: StepReport) -> None:
        if on_step:
            on_step(report)
        if report.step >= last_step:
            raise Pause

    return report_and_pause
