"""A baseline and its candidates side by side, played only as far as the gate asks."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from sapwood.config.loader import amended
from sapwood.config.settings import Recipe
from sapwood.core.errors import InputError
from sapwood.evolve.experiments.arms import Arm, FrozenArm, TrainedArm
from sapwood.evolve.experiments.eval_set import checked_eval_set
from sapwood.evolve.experiments.start_point import StartPoint
from sapwood.runs.archive import Scores
from sapwood.runtime.checks import check_endpoint
from sapwood.runtime.lifecycle import open_run, prepare_helpers
from sapwood.runtime.models import with_tiny_of
from sapwood.stats.gate import Decision, Gate, Pair, Unit
from sapwood.train.preflight import checked_methods

log = logging.getLogger(__name__)

DEFAULT_PAIRS: dict[Unit, int] = {"task": 200, "seed": 6}


@dataclass(frozen=True)
class GateTrial:
    """The arms of one test at the gate. All candidates share the baseline's scores."""

    gate: Gate
    baseline: Arm
    candidates: Sequence[Arm]

    def decide(self, name: str, arm: Arm, save: Callable[[], None] = lambda: None) -> Decision:
        """Compare one candidate with the baseline. `save` is called whenever an arm has new scores."""
        return self.gate.compare(self._pairs(name, arm, save))

    def _pairs(self, name: str, arm: Arm, save: Callable[[], None]) -> Iterator[Pair | None]:
        """Play up to the gate's next look, and only if the gate asks for more."""
        baseline = self.baseline
        done = 0
        for look in self.gate.looks:
            # The baseline plays first, as its lowest score is what the candidate's broken episodes get.
            baseline.score_up_to(look, save)
            arm.floor = baseline.results.floor
            arm.score_up_to(look, save)
            log.info("%s: %d of at most %d %ss played.", name, look, self.gate.budget, self.gate.unit)
            by_reward = "reward" in (arm.results.measure, baseline.results.measure)
            for index in range(done, look):
                yield _pair(arm.results.scores[index], baseline.results.scores[index], by_reward=by_reward)
            done = look


@contextlib.contextmanager
def open_trial(
    recipes: Sequence[Recipe],
    start: StartPoint,
    steps: int,
    pairs: int | None,
    level: float,
    *,
    gives_up: bool = False,
) -> Iterator[GateTrial]:
    """Open an arm for each recipe, of which the first is the baseline. Without `steps` no arm trains."""
    last_step = start.step + steps
    recipes = [_lasting_until(last_step, recipe) for recipe in recipes]
    with contextlib.ExitStack() as stack:
        baseline, *candidates = _open_arms(recipes, range(start.step + 1, last_step + 1), start, stack)

        task_count = len(baseline.eval_set.tasks)
        unit: Unit = "seed" if steps else "task"
        budget = pairs or DEFAULT_PAIRS[unit]
        if unit == "task":
            # There are always more seeds, but a task can be a pair only once.
            budget = min(budget, task_count)
        # A seed's success moves in steps of one task, so the gate takes no spread to be smaller than that.
        tasks_per_seed = min(task_count, recipes[0].eval.tasks or 1)
        gate = Gate(
            unit=unit,
            budget=budget,
            candidates=len(candidates),
            level=level,
            resolution=1 / tasks_per_seed,
            gives_up=gives_up,
        )
        yield GateTrial(gate, baseline, candidates)


def _lasting_until(step: int, recipe: Recipe) -> Recipe:
    """Lengthen a recipe whose run would end before the gate's training does."""
    return amended(recipe, {"steps": step}) if step > recipe.steps else recipe


def _open_arms(
    recipes: Sequence[Recipe], steps: range, start: StartPoint, stack: contextlib.ExitStack
) -> list[Arm]:
    """Open and check every arm, so that a bad one is refused before any has played."""
    baseline = recipes[0]
    baseline_run = stack.enter_context(open_run(baseline))
    eval_set = checked_eval_set(baseline_run, trained=bool(steps))
    for recipe in recipes:
        check_endpoint(recipe.harness, recipe.model)
        if not steps and (recipe.env, recipe.layers) != (baseline.env, baseline.layers):
            raise InputError(
                "Candidates are scored in the unchanged [env], so a change to it or its layers needs `steps`."
            )

    arms: list[Arm] = []
    for recipe in recipes:
        recipe = with_tiny_of(baseline_run, recipe)
        # Whatever an arm trains on, it is scored in the baseline's environment, so an easier one cannot win.
        scoring_recipe = recipe.model_copy(update={"env": baseline.env, "layers": baseline.layers})
        scoring_run = stack.enter_context(open_run(scoring_recipe))
        prepare_helpers(scoring_run)
        training_run = scoring_run
        if recipe != scoring_run.recipe:
            training_run = stack.enter_context(open_run(recipe))
            prepare_helpers(training_run)

        if not steps:
            arms.append(FrozenArm(scoring_run=scoring_run, eval_set=eval_set, start=start))
            continue
        checked_methods(training_run)
        # The run's pool of training tasks holds only for the settings and the environment that it was chosen
        # with.
        shares_pool = (recipe.pool, recipe.env) == (baseline.pool, baseline.env)
        arm = TrainedArm(
            training_run=replace(training_run, earlier_attempt=start.attempt),
            scoring_run=scoring_run,
            eval_set=eval_set,
            steps=steps,
            checkpoint=start.checkpoint,
            pool=start.pool if shares_pool else None,
        )
        arms.append(arm)
    return arms


def _pair(candidate_scores: Scores, baseline_scores: Scores, *, by_reward: bool) -> Pair | None:
    """Compare two arms on one pair's tasks. A task that an outage cost either arm is left out of both."""
    scored = [
        (candidate, baseline)
        for candidate, baseline in zip(candidate_scores, baseline_scores, strict=True)
        if candidate is not None and baseline is not None
    ]
    if not scored:
        return None
    difference = fmean(candidate - baseline for candidate, baseline in scored)
    baseline_mean = fmean(baseline for _, baseline in scored)
    every_score = [score for both in scored for score in both]
    reward_range = (min(every_score), max(every_score)) if by_reward else None
    return Pair(difference, baseline_mean, reward_range)
