"""Putting candidates through the gate, on fresh rollouts."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.config.loader import load_recipe
from sapwood.core.errors import InputError
from sapwood.evolve.describe import describe_gain
from sapwood.evolve.experiments.arms import Arm
from sapwood.evolve.experiments.start_point import StartPoint
from sapwood.evolve.experiments.trial import open_trial
from sapwood.stats.gate import LEVEL, Decision, Gate, Measure, Unit
from sapwood.stats.intervals import span_of

log = logging.getLogger(__name__)

Changes = Mapping[str, Any]  # by dotted key


@dataclass(frozen=True)
class Forecast:
    """Of the whole budget. A verdict may come sooner."""

    seconds: float
    endpoint_calls: int
    smallest_gain: float
    measure: Measure = "success"


@dataclass(frozen=True)
class GateReport:
    paired_by: Unit
    budget: int
    level: float
    forecast: Forecast
    decisions: dict[str, Decision]  # by candidate; none in a dry run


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
        StartPoint(),
        recipe,
        candidates,
        overrides=overrides or {},
        steps=steps,
        budget=budget,
        level=level,
        dry_run=dry_run,
    )


def gate_from(
    origin: StartPoint,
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
    recipes = [load_recipe(recipe, {**overrides, **changes}) for changes in ({}, *candidates.values())]
    with open_trial(recipes, origin, steps, budget, level) as trial:
        forecast = _forecast(trial.test, [trial.baseline, *trial.candidates])
        arms = () if dry_run else zip(candidates, trial.candidates, strict=True)
        decisions = {name: trial.decide(name, arm) for name, arm in arms}
    return GateReport(trial.test.unit, trial.test.budget, level, forecast, decisions)


def _forecast(test: Gate, arms: list[Arm]) -> Forecast:
    log.info("Timing a short pilot of each of the %d arms.", len(arms))
    costs, pilots = zip(*(arm.pilot() for arm in arms), strict=True)
    seconds = test.budget * sum(cost.seconds for cost in costs)
    calls = test.budget * sum(cost.calls for cost in costs)
    measure: Measure = "reward" if any(pilot.measure == "reward" for pilot in pilots) else "success"
    span = span_of([mean for pilot in pilots for mean in pilot.known_means]) if measure == "reward" else 1.0
    forecast = Forecast(round(seconds, 1), round(calls), span * round(test.smallest_gain, 3), measure)
    log.info(
        "Up to %d %ss for each arm: about %.1f minutes and %d endpoint calls. That finds a gain of %s.",
        test.budget,
        test.unit,
        seconds / 60,
        forecast.endpoint_calls,
        describe_gain(forecast.smallest_gain, measure),
    )
    return forecast
