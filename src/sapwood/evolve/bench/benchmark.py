"""What `[bench]` adds to an evolution: a choice of tasks before it, and a report on the evolver after it."""

import contextlib
import itertools
import logging
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from sapwood.algorithms.recipe_function import RecipeFunction
from sapwood.config.loader import amended, with_harness
from sapwood.config.settings import Recipe
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Episode
from sapwood.core.errors import InputError
from sapwood.core.task import Split, Task
from sapwood.core.versioned import read_versioned
from sapwood.envs.datasets.splits import SplitsFile
from sapwood.eval.scores import compare
from sapwood.evolve.bench.sensitivity import stratified_split
from sapwood.evolve.bench.workshop import Workshop
from sapwood.evolve.budget import OutOfRollouts
from sapwood.evolve.candidates.drafter import RoundDrafter, RoundSpec
from sapwood.evolve.candidates.proposals import Evidence
from sapwood.evolve.candidates.proposer_model import open_proposer_model
from sapwood.evolve.experiments.eval_set import score_tasks
from sapwood.evolve.experiments.harness_failures import penalize_harness_failures
from sapwood.evolve.experiments.start_point import StartPoint
from sapwood.evolve.harnesses.population import SearchDeclined
from sapwood.evolve.proposers.hsi import random_edits
from sapwood.evolve.search import RecipeSearch
from sapwood.runs import atomic
from sapwood.runs.archive import FORMAT as ARCHIVE_FORMAT
from sapwood.runs.archive import ROOT, RUN, Archive
from sapwood.runs.evaluations import Evaluation, Gain
from sapwood.runs.folder import RunFolder
from sapwood.runs.records import to_json
from sapwood.runtime.agent import Agent
from sapwood.runtime.checks import check_endpoint
from sapwood.runtime.lifecycle import agent_for, open_run
from sapwood.runtime.models import with_tiny_of

log = logging.getLogger(__name__)

FORMAT = 1
SURVEY_FILE = "survey.json"
MIN_TASKS = 4  # of the visible, and of the hidden
MAX_HARNESS_DRAWS = 200


@dataclass
class HarnessSurvey:
    """survey.json: what was measured before the evolver ran. It is saved as it grows, for a resume."""

    format: int
    tasks: list[str]
    harnesses: list[dict[str, Any]]  # the changes that make each from the recipe's
    scores: list[list[float]] = field(default_factory=list)  # of each harness so far, by task
    repeats: list[float] = field(default_factory=list)  # the recipe's score on the visible tasks, by seed


@dataclass(frozen=True)
class BenchReport:
    """How an evolver's winner compares with the start and with the reference harness, on hidden tasks."""

    format: int
    surveyed: int  # tasks
    visible: int
    hidden: int
    noise: float  # from the worst repeat to the best
    reference: Evaluation
    over_start: Gain | None
    over_reference: Gain | None
    anytime: float | None  # the best score so far on visible tasks, as a mean over the candidates


class Bench:
    """One run of Evo-Bench. Call `prepare_splits`, `run_evolver` and `report`, in that order."""

    _survey: HarnessSurvey
    _visible: list[str]
    _hidden: list[str]

    def __init__(self, recipe: Recipe, folder: RunFolder) -> None:
        self._recipe = recipe
        self._settings = recipe.bench
        self._folder = folder
        if not recipe.evolve.frozen or recipe.env.mix or recipe.eval.split != "test":
            raise InputError(
                "[bench] is for a frozen model in one environment. "
                "Set evolve.frozen=true, and leave out env.mix and eval.split."
            )
        evolver = recipe.bench.evolver
        self._evolver = RecipeFunction.find("bench.evolver", evolver, {}) if evolver else None

        # The survey is costly, so a fault in the reference harness or in the search is reported before it.
        reference = self._with_reference_harness(recipe)
        with open_run(reference):
            check_endpoint(reference.harness, reference.model)
        RecipeSearch(recipe, folder.path / "unused").budget.check(steps=0)

    def prepare_splits(self) -> Recipe:
        """Return the recipe with the visible tasks as dev and validation, and the hidden ones as the test."""
        with agent_for(self._recipe) as agent:
            (loaded_env,) = agent.run.envs
            tasks = {task.id: task for task in loaded_env.tasks.tasks}
            self._survey_harnesses(agent, tasks)
            self._choose_tasks()
            # Other splits would give `tiny` another warm start, and the survey was of this one.
            recipe = with_tiny_of(agent.run, self._recipe)
            self._measure_noise(agent, [tasks[task_id] for task_id in self._visible])

        task_ids: dict[Split, list[str]] = {
            "train": [task.id for task in tasks.values() if task.split == "train"],
            # The visible tasks are ordered by stratum, so taking every other one keeps both halves alike.
            "dev": self._visible[::2],
            "validation": self._visible[1::2],
            "test": self._hidden,
        }
        splits_path = self._folder.path / "splits.json"
        atomic.write_text(splits_path, to_json(SplitsFile(1, task_ids)))
        log.info(
            "Of %d tasks, %d are visible and %d hidden.",
            len(self._survey.tasks),
            len(self._visible),
            len(self._hidden),
        )
        return amended(recipe, {"env.splits": str(splits_path), "eval.tasks": len(self._hidden)})

    def run_evolver(self, search: RecipeSearch) -> None:
        """Run the user's evolver, or else Sapwood's own search."""
        if not self._evolver:
            search.run_rounds(StartPoint(), steps=0)
            return
        if search.archive.lineage:  # it finished before an interruption
            return
        with agent_for(search.winner) as agent:
            with open_proposer_model(agent.run) as model:
                workshop = Workshop(agent, search.archive, model, search.save)
                chosen = None
                with contextlib.suppress(OutOfRollouts), self._evolver.attribute_errors(OutOfRollouts):
                    chosen = self._evolver(workshop, {})
            if not isinstance(chosen, Mapping | None):
                raise self._evolver.fault(f"gave {chosen!r:.60}. Return keys of [harness], or None")
            workshop.adopt(chosen)

    def report(
        self, search: RecipeSearch, evaluate: Callable[[RunFolder, Recipe], Evaluation]
    ) -> BenchReport:
        """Evaluate the reference harness, and write bench.json. The start and the winner have played."""
        reference_folder = RunFolder(self._folder.path / "reference")
        reference = evaluate(reference_folder, self._with_reference_harness(search.budget.recipe))
        start_episodes = self._episodes_in("before")
        winner_episodes = self._episodes_in(RUN) or start_episodes  # there are none if the start won
        over_start = compare(winner_episodes, start_episodes)
        over_reference = compare(winner_episodes, self._episodes_in("reference"))

        kept = [candidate for candidate in search.archive.candidates if candidate.verdict == "kept"]
        scores = [candidate.score for candidate in kept if candidate.score is not None]
        best_so_far = list(itertools.accumulate(scores, max))
        report = BenchReport(
            format=FORMAT,
            surveyed=len(self._survey.tasks),
            visible=len(self._visible),
            hidden=len(self._hidden),
            noise=max(self._survey.repeats) - min(self._survey.repeats),
            reference=reference,
            over_start=over_start.outcome if over_start else None,
            over_reference=over_reference.outcome if over_reference else None,
            anytime=fmean(best_so_far) if best_so_far else None,
        )
        atomic.write_text(self._folder.path / "bench.json", to_json(report))
        return report

    def _survey_harnesses(self, agent: Agent, tasks: Mapping[str, Task]) -> None:
        """Score a variety of harnesses on held-out tasks, or go on with a stored survey."""
        held_out = [task.id for task in tasks.values() if task.split != "train"]
        path = self._folder.path / SURVEY_FILE
        if path.exists():
            self._survey = read_versioned(HarnessSurvey, path, FORMAT, "Restore it, or choose another --out.")
        else:
            self._survey = self._new_survey(agent, held_out)
            self._save_survey()
            self._folder.write_recipe(self._recipe)
        survey = self._survey
        if not set(survey.tasks) <= set(held_out):
            raise InputError(
                f"The tasks have changed since {self._folder.path} was started. Restore them.", "tasks"
            )

        # The scores are saved after each harness, so a resume goes on with the first that has none.
        surveyed_tasks = [tasks[task_id] for task_id in survey.tasks]
        for changes in survey.harnesses[len(survey.scores) :]:
            log.info("Surveying harness %d of %d.", len(survey.scores) + 1, len(survey.harnesses))
            edited_agent = agent.in_harness(amended(self._recipe, changes).harness)
            survey.scores.append(_task_scores(edited_agent, surveyed_tasks, "survey"))
            self._save_survey()

    def _new_survey(self, agent: Agent, held_out: list[str]) -> HarnessSurvey:
        rng = random.Random(derive_seed(self._recipe.seed, "survey"))
        task_ids = rng.sample(held_out, min(len(held_out), self._settings.tasks))
        # The edits need evidence, such as successes to show. This play is outside the evolver's budget.
        spec = RoundSpec(ROOT, agent.run.datasets("train"), samples=2)
        drafter = RoundDrafter(agent, Archive(ARCHIVE_FORMAT, 0), step=0, proposer_model=None, spec=spec)
        harnesses = itertools.islice(_random_harnesses(drafter.evidence()), self._settings.harnesses)
        return HarnessSurvey(FORMAT, task_ids, list(harnesses))

    def _choose_tasks(self) -> None:
        """Split the tasks that tell the surveyed harnesses apart into visible and hidden ones."""
        scores_by_task = zip(*self._survey.scores, strict=True)
        table = dict(zip(self._survey.tasks, scores_by_task, strict=True))
        rng = random.Random(derive_seed(self._recipe.seed, "split"))
        self._visible, self._hidden = stratified_split(
            table, self._settings.keep, self._settings.visible, rng
        )
        if min(len(self._visible), len(self._hidden)) < MIN_TASKS:
            raise SearchDeclined(
                f"Only {len(self._visible) + len(self._hidden)} of {len(table)} tasks tell harnesses apart. "
                "Start anew with more bench.tasks or bench.harnesses, or a harness that solves some.",
                "tasks",
            )

    def _measure_noise(self, agent: Agent, tasks: list[Task]) -> None:
        for number in range(len(self._survey.repeats), self._settings.repeats):
            self._survey.repeats.append(fmean(_task_scores(agent, tasks, f"repeat {number}")))
            self._save_survey()

    def _save_survey(self) -> None:
        atomic.write_text(self._folder.path / SURVEY_FILE, to_json(self._survey))

    def _episodes_in(self, subfolder: str) -> list[Episode]:
        return penalize_harness_failures(RunFolder(self._folder.path / subfolder).episodes("model") or [])

    def _with_reference_harness(self, recipe: Recipe) -> Recipe:
        return with_harness(recipe, self._settings.reference or {})


def _random_harnesses(evidence: Evidence) -> Iterator[dict[str, Any]]:
    """Yield no changes first, and then those of distinct harnesses that are a few random edits away."""
    # The survey must not depend on the evolver's model, nor on which parts that evolver may edit.
    recipe = amended(evidence.recipe, {"evolve.model": None, "evolve.parts": None})
    seen = [recipe.harness]
    yield {}
    for _ in range(MAX_HARNESS_DRAWS):
        changes = random_edits(replace(evidence, recipe=recipe))
        harness = amended(recipe, changes).harness
        if harness not in seen:
            seen.append(harness)
            yield changes


def _task_scores(agent: Agent, tasks: list[Task], seed_key: str) -> list[float]:
    return score_tasks(agent, [("", task) for task in tasks], seed_key).means_or_floor
