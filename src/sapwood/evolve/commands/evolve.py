"""`sapwood evolve`: search, train on with the winner, and search again."""

import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.chat.response_cache import CALLS_FILE, ResponseCache
from sapwood.config.loader import load_recipe, with_stored_tasks
from sapwood.config.settings import Recipe
from sapwood.core.usage import Usage
from sapwood.eval.evaluation import evaluate_in
from sapwood.eval.scores import summarise
from sapwood.evolve.alternation import alternate
from sapwood.evolve.bench.benchmark import Bench, BenchReport
from sapwood.evolve.commands.resume import check_evolution
from sapwood.evolve.experiments.harness_failures import penalize_harness_failures
from sapwood.evolve.experiments.start_point import StartPoint
from sapwood.evolve.search import Search
from sapwood.evolve.worlds.repair import repair
from sapwood.evolve.worlds.scenario import with_its_world
from sapwood.runs import atomic
from sapwood.runs.archive import RUN, Candidate
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.folder import RunFolder, write_recipe
from sapwood.runtime.checks import refuse_teams
from sapwood.train.progress import OnStep


@dataclass(frozen=True)
class Evolution:
    """`before` and `after` are of the held-out tasks, which are played once the search has ended."""

    before: Evaluation
    after: Evaluation
    changes: dict[str, Any]  # from the recipe to the winner
    candidates: tuple[Candidate, ...]
    rollouts: int  # of the search
    usage: Usage  # of the search
    spent: float  # on endpoints that have prices, in all
    seconds: float
    winner: str  # its recipe file
    model: str | None  # None if it is frozen
    out: str
    bench: BenchReport | None = None


def evolve(
    recipe: str | Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    on_step: OnStep | None = None,
) -> Evolution:
    """Search for changes that pass the gate, as the recipe's `[evolve]` says, and train with them.

    Raises `InputError` for what cannot be run, and `RunError` if the search cannot go on.
    """
    started, given = time.monotonic(), load_recipe(recipe, overrides)
    folder = RunFolder.named(out, f"{Path(recipe).stem}-evolve", resume=resume)
    given = with_stored_tasks(given, folder.recipe)
    check_evolution(folder, given, resume=resume)
    refuse_teams(given.env, "`sapwood evolve`")
    with folder.locked(), ResponseCache(folder.path / CALLS_FILE, given.evolve.spend).activated() as ledger:
        bench = None if given.bench.reference is None else Bench(given, folder)
        settings = with_its_world(bench.with_its_splits() if bench else given, folder)
        is_gated = not settings.evolve.repairs
        search = Search(settings, folder.path, is_gated=is_gated)
        if is_gated and not search.archive.rounds:
            search.budget.check(search.budget.horizon(0))
        search.save()
        folder.write_recipe(given)
        model = None
        if not settings.evolve.frozen:
            summary = alternate(search, settings, folder, on_step)
            before, after, model = summary.before, summary.after, summary.model
        elif is_gated:
            before, after = _search_frozen(search, settings, folder, bench)
        else:
            before = after = _repair_frozen(search, folder)
        report = bench.report(search, functools.partial(_evaluated, search)) if bench else None
    archive = search.archive
    return Evolution(
        before=before,
        after=after,
        changes=archive.changes,
        candidates=tuple(archive.candidates),
        rollouts=archive.rollouts,
        usage=archive.usage,
        spent=ledger.spent,
        seconds=time.monotonic() - started,
        winner=str(folder.winner),
        model=model,
        out=str(folder.path),
        bench=report,
    )


def _search_frozen(
    search: Search, recipe: Recipe, folder: RunFolder, bench: Bench | None
) -> tuple[Evaluation, Evaluation]:
    """Before and after. Once the held-out tasks have been played, it searches no more."""
    start = RunFolder(folder.path / "before")
    if not start.path.exists():
        try:
            if bench:
                bench.evolve(search)
            else:
                search.run(StartPoint(), 0)
        finally:  # a search that is stopped keeps what has passed the gate
            write_recipe(folder.winner, search.winner)
    before = _evaluated(search, start, recipe)
    after = (
        _evaluated(search, RunFolder(folder.path / RUN), search.winner) if search.archive.changes else before
    )
    return before, after


def _repair_frozen(search: Search, folder: RunFolder) -> Evaluation:
    repair(search, 0, ())
    write_recipe(folder.winner, search.winner)
    return _evaluated(search, RunFolder(folder.path / RUN), search.winner)


def _evaluated(search: Search, folder: RunFolder, recipe: Recipe) -> Evaluation:
    if folder.evaluation() and folder.grader() not in (None, search.grader):
        aside = folder.path.with_name("superseded")
        aside.mkdir(exist_ok=True)
        folder.path.rename(aside / f"{folder.path.name}-{len(list(aside.iterdir())) + 1}")
    if not folder.evaluation():
        atomic.remove(folder.path)  # what an interruption left of it
        evaluate_in(folder, recipe)
        folder.write_grader(search.grader)
    return summarise(penalize_harness_failures(folder.episodes("model") or []))
