"""Putting candidates through the gate, on fresh rollouts."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from sapwood.core.errors import InputError
from sapwood.evolve.arms import Exam, Frozen, Scores, Trained
from sapwood.recipes.loading import load_recipe
from sapwood.recipes.settings import TINY, Recipe
from sapwood.runs.records import Pool
from sapwood.stats.gate import LEVEL, Decision, Gate, Unit
from sapwood.train.agent import check_endpoint
from sapwood.train.training import checked_algorithms
from sapwood.train.venue import Venue, open_venue

log = logging.getLogger(__name__)

DEFAULT_BUDGET: dict[Unit, int] = {"task": 200, "seed": 6}

Changes = Mapping[str, Any]  # by dotted key


@dataclass(frozen=True)
class Forecast:
    """Of the whole budget. A verdict may come sooner."""

    seconds: float
    endpoint_calls: int
    smallest_gain: float


@dataclass(frozen=True)
class GateReport:
    paired_by: Unit
    budget: int
    level: float
    forecast: Forecast
    decisions: dict[str, Decision]  # by candidate; none in a dry run


@dataclass(frozen=True)
class Origin:
    """Where in a run the arms begin."""

    step: int = 0
    checkpoint: Path | None = None
    pool: Pool | None = None


def gate(
    recipe: str | Path,
    candidates: Mapping[str, Changes],
    *,
    overrides: Changes | None = None,
    steps: int = 0,
    budget: int | None = None,
    level: float = LEVEL,
    dry_run: bool = False,
) -> GateReport:
    """Test each of `candidates`, which are named changes to the recipe, against the recipe as it is.

    With `steps`, each side trains for so long, and a pair is a training seed. Without, a pair is a task.
    `budget` is the most pairs for a candidate. Raises `InputError` for what cannot be run.
    """
    return gate_from(
        Origin(),
        recipe,
        candidates,
        overrides=overrides or {},
        steps=steps,
        budget=budget,
        level=level,
        dry_run=dry_run,
    )


def gate_from(
    origin: Origin,
    recipe: str | Path,
    candidates: Mapping[str, Changes],
    *,
    overrides: Changes,
    steps: int,
    budget: int | None,
    level: float = LEVEL,
    dry_run: bool,
) -> GateReport:
    if not candidates or steps < 0 or (budget is not None and budget < 2) or not 0 < level < 1:
        raise InputError(
            "The gate needs a candidate, 0 or more steps, 2 or more pairs, and a level such as 0.05."
        )
    unit: Unit = "seed" if steps else "task"
    trained = range(origin.step + 1, origin.step + steps + 1)
    recipes = [
        _long_enough(recipe, {**overrides, **changes}, trained) for changes in ({}, *candidates.values())
    ]
    with contextlib.ExitStack() as stack:
        baseline, *arms = _arms(recipes, trained, origin, stack)
        tasks, budget = len(baseline.exam.tasks), budget or DEFAULT_BUDGET[unit]
        resolution = 1 / min(tasks, recipes[0].eval.tasks or 1)
        test = Gate(unit, budget if steps else max(2, min(budget, tasks)), len(arms), level, resolution)
        forecast = _forecast(test, [baseline, *arms])
        known: list[Scores] = []  # the baseline's scores, which all candidates share
        decisions = {
            name: test.decide(_differences(test, name, arm, baseline, known))
            for name, arm in zip(candidates, arms, strict=True)
            if not dry_run
        }
    return GateReport(unit, test.budget, level, forecast, decisions)


def _long_enough(source: str | Path, changes: Changes, trained: range) -> Recipe:
    recipe = load_recipe(source, changes)
    return (
        load_recipe(source, {**changes, "steps": trained[-1]}) if trained.stop > recipe.steps + 1 else recipe
    )


def _arms(
    recipes: list[Recipe], trained: range, origin: Origin, stack: contextlib.ExitStack
) -> list[Frozen | Trained]:
    """All are checked before any plays. Whatever it trains on, each is scored in the first's environment."""
    first = recipes[0]
    exam = Exam.of(home := stack.enter_context(open_venue(first)))
    if len(exam.tasks) < 2 or (trained and not first.eval.tasks):
        raise InputError(
            "The gate needs held-out tasks. Add some to the validation split, and set eval.tasks."
        )
    for recipe in recipes:
        check_endpoint(recipe, recipe.model)
        if not trained and (recipe.env, recipe.layers) != (first.env, first.layers):
            raise InputError(
                "Candidates are scored in the unchanged [env], so a change to it or its layers needs `steps`."
            )
    arms: list[Frozen | Trained] = []
    for recipe in recipes:
        if recipe.model.name == TINY:  # or each environment and prompt would get a warm start of its own
            recipe = recipe.model_copy(
                update={"model": recipe.model.model_copy(update={"name": _tiny(home)})}
            )
        venue = stack.enter_context(
            open_venue(recipe.model_copy(update={"env": first.env, "layers": first.layers}))
        )
        own = venue if venue.recipe == recipe else stack.enter_context(open_venue(recipe))
        for one in [venue] if own is venue else [venue, own]:
            one.prepare_helpers()
        if trained:
            checked_algorithms(own)
            pool = origin.pool if (recipe.pool, recipe.env) == (first.pool, first.env) else None
            arms.append(Trained(venue, exam, own, trained, origin.checkpoint, pool))
        else:
            arms.append(Frozen(venue, exam))
    return arms


def _tiny(venue: Venue) -> str:
    from sapwood.train.warm_start import tiny_model  # loads torch

    return str(tiny_model(venue))


def _forecast(test: Gate, arms: list[Frozen | Trained]) -> Forecast:
    log.info("Timing a short pilot of each of the %d arms.", len(arms))
    costs = [arm.pilot() for arm in arms]
    seconds, calls = (
        test.budget * sum(getattr(cost, name) for cost in costs) for name in ("seconds", "calls")
    )
    forecast = Forecast(round(seconds, 1), round(calls), round(test.smallest_gain, 3))
    log.info(
        "Up to %d %ss for each arm: about %.1f minutes and %d endpoint calls. "
        "That finds a gain of %.0f points.",
        *(test.budget, test.unit, seconds / 60, forecast.endpoint_calls, 100 * forecast.smallest_gain),
    )
    return forecast


def _differences(
    test: Gate, name: str, arm: Frozen | Trained, baseline: Frozen | Trained, known: list[Scores]
) -> Iterator[float | None]:
    """Played only as the gate asks for them, from one look to the next."""
    done = 0
    for look in test.looks:
        if len(known) < look:
            known += baseline.scores(range(len(known), look))
        pairs = zip(arm.scores(range(done, look)), known[done:look], strict=True)
        log.info("%s: %d of at most %d %ss played.", name, look, test.budget, test.unit)
        yield from (_difference(ours, theirs) for ours, theirs in pairs)
        done = look


def _difference(ours: Scores, theirs: Scores) -> float | None:
    """A task that an outage cost either side is left out of both."""
    both = [a - b for a, b in zip(ours, theirs, strict=True) if a is not None and b is not None]
    return fmean(both) if both else None
