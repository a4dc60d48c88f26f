"""A baseline and its candidates side by side, played only as far as the gate asks."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from sapwood.config.loader import amended
from sapwood.config.settings import Recipe
from sapwood.core.errors import InputError
from sapwood.evolve.experiments.arms import Arm, EvalSet, FrozenArm, TrainedArm
from sapwood.evolve.experiments.start_point import StartPoint
from sapwood.runs.archive import Scores
from sapwood.runtime.checks import check_endpoint
from sapwood.runtime.context import RunContext
from sapwood.runtime.lifecycle import open_run, prepare_helpers
from sapwood.runtime.models import with_tiny_of
from sapwood.stats.gate import Decision, Gate, Pair, Unit
from sapwood.train.preflight import checked_methods

log = logging.getLogger(__name__)

DEFAULT_PAIRS: dict[Unit, int] = {"task": 200, "seed": 6}


@dataclass(frozen=True)
class Trial:
    test: Gate
    baseline: Arm  # whose scores all candidates share
    candidates: Sequence[Arm]

    def decide(self, name: str, arm: Arm, save: Callable[[], None] = lambda: None) -> Decision:
        """`save` is called whenever an arm's sheet has grown."""
        return self.test.compare(self._pairs(name, arm, save))

    def _pairs(self, name: str, arm: Arm, save: Callable[[], None]) -> Iterator[Pair | None]:
        done = 0
        for look in self.test.looks:
            self.baseline.score_up_to(look, save)
            arm.floor = self.baseline.sheet.floor
            arm.score_up_to(look, save)
            log.info("%s: %d of at most %d %ss played.", name, look, self.test.budget, self.test.unit)
            ours, theirs = arm.sheet, self.baseline.sheet
            is_by_reward = "reward" in (ours.measure, theirs.measure)
            for index in range(done, look):
                yield _pair(ours.scores[index], theirs.scores[index], is_by_reward=is_by_reward)
            done = look


@contextlib.contextmanager
def open_trial(
    recipes: Sequence[Recipe], origin: StartPoint, steps: int, pairs: int | None, level: float
) -> Iterator[Trial]:
    """The first recipe is the baseline. Without `steps` no arm trains, and a pair is a task."""
    unit: Unit = "seed" if steps else "task"
    trained = range(origin.step + 1, origin.step + steps + 1)
    pairs = pairs or DEFAULT_PAIRS[unit]
    recipes = [
        amended(one, {"steps": trained[-1]}) if trained.stop > one.steps + 1 else one for one in recipes
    ]
    with contextlib.ExitStack() as stack:
        baseline, *arms = _arms(recipes, trained, origin, stack)
        tasks = len(baseline.exam.tasks)
        resolution = 1 / min(tasks, recipes[0].eval.tasks or 1)
        test = Gate(unit, pairs if steps else min(pairs, tasks), len(arms), level, resolution)
        yield Trial(test, baseline, arms)


def checked_exam(run: RunContext, *, trained: bool) -> EvalSet:
    if len((exam := EvalSet.of(run)).tasks) < 2 or (trained and not run.recipe.eval.tasks):
        raise InputError(
            "The gate needs held-out tasks. Add some to the validation split, and set eval.tasks."
        )
    return exam


def _arms(
    recipes: Sequence[Recipe], trained: range, origin: StartPoint, stack: contextlib.ExitStack
) -> list[Arm]:
    """All are checked before any plays. Whatever it trains on, each is scored in the first's environment."""
    first = recipes[0]
    exam = checked_exam(home := stack.enter_context(open_run(first)), trained=bool(trained))
    for recipe in recipes:
        check_endpoint(recipe.harness, recipe.model)
        if not trained and (recipe.env, recipe.layers) != (first.env, first.layers):
            raise InputError(
                "Candidates are scored in the unchanged [env], so a change to it or its layers needs `steps`."
            )
    arms: list[Arm] = []
    for recipe in recipes:
        recipe = with_tiny_of(home, recipe)
        run = stack.enter_context(
            open_run(recipe.model_copy(update={"env": first.env, "layers": first.layers}))
        )
        own = run if run.recipe == recipe else stack.enter_context(open_run(recipe))
        for one in [run] if own is run else [run, own]:
            prepare_helpers(one)
        if trained:
            checked_methods(own)
            pool = origin.pool if (recipe.pool, recipe.env) == (first.pool, first.env) else None
            arms.append(TrainedArm(run, exam, own, trained, origin.checkpoint, pool))
        else:
            arms.append(FrozenArm(run, exam, origin))
    return arms


def _pair(ours: Scores, theirs: Scores, *, is_by_reward: bool) -> Pair | None:
    """A task that an outage cost either side is left out of both."""
    both = [(a, b) for a, b in zip(ours, theirs, strict=True) if a is not None and b is not None]
    if not both:
        return None
    rewards = (min(map(min, both)), max(map(max, both))) if is_by_reward else None
    return Pair(fmean(a - b for a, b in both), fmean(b for _, b in both), rewards)
