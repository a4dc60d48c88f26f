"""What `[bench]` adds to an evolution: its tasks before, and its reference and noise floor after."""

import contextlib
import itertools
import logging
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from sapwood.algorithms.hook import Hook
from sapwood.config.loader import amended, with_harness
from sapwood.config.settings import Recipe
from sapwood.core.digest import derive_seed
from sapwood.core.errors import InputError
from sapwood.core.task import Task
from sapwood.core.versioned import read_versioned
from sapwood.envs.datasets.splits import SplitsFile
from sapwood.eval.scores import compare
from sapwood.evolve.bench.sensitivity import split
from sapwood.evolve.bench.workshop import Workshop
from sapwood.evolve.candidates.drafter import RoundDrafter, RoundSpec
from sapwood.evolve.candidates.probe import OutOfRollouts
from sapwood.evolve.candidates.proposals import Evidence
from sapwood.evolve.candidates.proposer_model import open_proposer_model
from sapwood.evolve.experiments.arms import score_tasks
from sapwood.evolve.experiments.harness_failures import penalize_harness_failures
from sapwood.evolve.experiments.start_point import StartPoint
from sapwood.evolve.harnesses.population import Declined
from sapwood.evolve.proposers.hsi import random_edits
from sapwood.evolve.search import Search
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
SURVEY = "survey.json"
FEWEST_TASKS = 4  # of the visible, and of the hidden
MOST_DRAWS = 200


@dataclass
class Survey:
    """What was measured before the evolver ran."""

    format: int
    tasks: list[str]
    harnesses: list[dict[str, Any]]  # their changes
    scores: list[list[float]] = field(default_factory=list)  # of each of those so far, by task
    # The recipe's own on the visible tasks, in other seeds.
    repeats: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class BenchReport:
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
    def __init__(self, recipe: Recipe, folder: RunFolder) -> None:
        self._given, self._settings, self._folder = recipe, recipe.bench, folder
        self._splits, self._surveyed = folder.path / "splits.json", folder.path / SURVEY
        if not recipe.evolve.frozen or recipe.env.mix or recipe.eval.split != "test":
            raise InputError(
                "[bench] is for a frozen model in one environment. "
                "Set evolve.frozen=true, and leave out env.mix and eval.split."
            )
        self._evolver = Hook.find("bench.evolver", name, {}) if (name := recipe.bench.evolver) else None
        with open_run(reference := self._with_reference(recipe)):  # which checks it
            check_endpoint(reference.harness, reference.model)
        Search(recipe, folder.path / "unused").budget.check(0)  # so that a fault shows before the survey

    def with_its_splits(self) -> Recipe:
        """The recipe with the visible tasks as dev and validation, and the hidden ones as the test."""
        with agent_for(self._given) as agent:
            self._survey = survey = self._survey_of(agent)
            scores = dict(zip(survey.tasks, zip(*survey.scores, strict=True), strict=True))
            rng = random.Random(derive_seed(self._given.seed, "split"))
            visible, hidden = split(scores, self._settings.keep, self._settings.visible, rng)
            if min(len(visible), len(hidden)) < FEWEST_TASKS:
                raise Declined(
                    f"Only {len(visible) + len(hidden)} of {len(scores)} tasks tell harnesses apart. "
                    "Start anew with more bench.tasks or bench.harnesses, or a harness that solves some.",
                    "tasks",
                )
            pinned = with_tiny_of(agent.run, self._given)
            tasks = {task.id: task for task in agent.run.envs[0].tasks.tasks}
            for number in range(len(survey.repeats), self._settings.repeats):
                survey.repeats.append(
                    fmean(_scores(agent, [tasks[name] for name in visible], f"repeat {number}"))
                )
                self._save(survey)
        training = [name for name, task in tasks.items() if task.split == "train"]
        splits = SplitsFile(
            1, {"train": training, "dev": visible[::2], "validation": visible[1::2], "test": hidden}
        )
        atomic.write_text(self._splits, to_json(splits))
        self._counts = len(survey.tasks), len(visible), len(hidden)
        log.info("Of %d tasks, %d are visible and %d hidden.", *self._counts)
        return amended(pinned, {"env.splits": str(self._splits), "eval.tasks": len(hidden)})

    def evolve(self, search: Search) -> None:
        if not self._evolver:
            return search.run(StartPoint(), 0)
        if search.archive.lineage:
            return None
        with agent_for(search.winner) as agent:
            with open_proposer_model(agent.run) as model:
                workshop = Workshop(agent, search.archive, model, search.save)
                chosen = None
                with contextlib.suppress(OutOfRollouts), self._evolver.attribute_errors(OutOfRollouts):
                    chosen = self._evolver(workshop, {})
            if not isinstance(chosen, Mapping | None):
                raise self._evolver.fault(f"gave {chosen!r:.60}. Return keys of [harness], or None")
            return workshop.freeze(chosen)

    def report(self, search: Search, evaluated: Callable[[RunFolder, Recipe], Evaluation]) -> BenchReport:
        """Once the start and the winner have played the hidden tasks."""
        folders = [RunFolder(self._folder.path / name) for name in ("before", RUN, "reference")]
        reference = evaluated(folders[2], self._with_reference(search.budget.recipe))
        start, winner, theirs = (
            penalize_harness_failures(folder.episodes("model") or []) for folder in folders
        )
        gains = [compare(winner or start, other) for other in (start, theirs)]
        finished = [one.score for one in search.archive.candidates if one.verdict == "kept"]
        bests = list(itertools.accumulate((score for score in finished if score is not None), max))
        surveyed, visible, hidden = self._counts
        report = BenchReport(
            format=FORMAT,
            surveyed=surveyed,
            visible=visible,
            hidden=hidden,
            noise=max(self._survey.repeats) - min(self._survey.repeats),
            reference=reference,
            over_start=gains[0].outcome if gains[0] else None,
            over_reference=gains[1].outcome if gains[1] else None,
            anytime=fmean(bests) if bests else None,
        )
        atomic.write_text(self._folder.path / "bench.json", to_json(report))
        return report

    def _survey_of(self, agent: Agent) -> Survey:
        recipe, (loaded_env,) = self._given, agent.run.envs
        held_out = {task.id: task for task in loaded_env.tasks.tasks if task.split != "train"}
        if self._surveyed.exists():
            survey = read_versioned(Survey, self._surveyed, FORMAT, "Restore it, or choose another --out.")
        else:
            rng = random.Random(derive_seed(recipe.seed, "survey"))
            names = rng.sample(list(held_out), min(len(held_out), self._settings.tasks))
            brief = RoundSpec(ROOT, agent.run.datasets("train"), tries=2)
            evidence = RoundDrafter(agent, Archive(ARCHIVE_FORMAT, 0), 0, None, brief).evidence()
            survey = Survey(
                FORMAT, names, list(itertools.islice(_assorted(evidence), self._settings.harnesses))
            )
            self._save(survey)
            self._folder.write_recipe(recipe)
        if not held_out.keys() >= set(survey.tasks):
            raise InputError(
                f"The tasks have changed since {self._folder.path} was started. Restore them.", "tasks"
            )
        for changes in survey.harnesses[len(survey.scores) :]:
            log.info("Surveying harness %d of %d.", len(survey.scores) + 1, len(survey.harnesses))
            playing = agent.in_harness(amended(recipe, changes).harness)
            survey.scores.append(_scores(playing, [held_out[name] for name in survey.tasks], "survey"))
            self._save(survey)
        return survey

    def _save(self, survey: Survey) -> None:
        atomic.write_text(self._surveyed, to_json(survey))

    def _with_reference(self, recipe: Recipe) -> Recipe:
        return with_harness(recipe, self._settings.reference or {})


def _assorted(evidence: Evidence) -> Iterator[dict[str, Any]]:
    """The recipe's harness, and others that are a few random edits away from it, each once."""
    unaided = amended(
        evidence.recipe, {"evolve.model": None, "evolve.proposer": "rules", "evolve.parts": None}
    )
    seen = [unaided.harness]
    yield {}
    for _ in range(MOST_DRAWS):
        changes = random_edits(replace(evidence, recipe=unaided))
        if (harness := amended(unaided, changes).harness) not in seen:
            seen.append(harness)
            yield changes


def _scores(agent: Agent, tasks: list[Task], draw: str) -> list[float]:
    return score_tasks(agent, [("", task) for task in tasks], draw).means_or_floor
