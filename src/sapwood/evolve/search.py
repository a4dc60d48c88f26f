"""The one loop: diagnose, propose, test at the gate, archive."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from sapwood.algorithms.hook import Hook
from sapwood.chat.models import ChatModel
from sapwood.config.loader import amended
from sapwood.config.settings import Recipe
from sapwood.core.errors import InputError
from sapwood.core.finding import Finding
from sapwood.evolve.budget import Budget, leave_untested
from sapwood.evolve.candidates.drafter import RoundDrafter
from sapwood.evolve.candidates.probe import OutOfRollouts
from sapwood.evolve.candidates.proposer_model import open_proposer_model
from sapwood.evolve.describe import describe_candidate
from sapwood.evolve.experiments.start_point import StartPoint, agent_at
from sapwood.evolve.experiments.trial import checked_exam, open_trial
from sapwood.evolve.harnesses.population import Population
from sapwood.evolve.preflight import check_search, doubt_the_exam
from sapwood.evolve.proposers import PROPOSERS
from sapwood.runs.archive import FORMAT, Archive, Candidate, Round
from sapwood.runs.lessons import LESSONS, EditGain, given_lessons, lessons_of, write_lessons
from sapwood.runtime.agent import Agent
from sapwood.runtime.examples import without_examples
from sapwood.runtime.lifecycle import open_run, prepare_helpers
from sapwood.stats.gate import LEVEL, Decision
from sapwood.train.grader import grader_digest

log = logging.getLogger(__name__)


class Search:
    """Its archive is in `folder`, and is saved whenever it grows."""

    def __init__(self, recipe: Recipe, folder: Path, *, is_gated: bool = True) -> None:
        self._base, self._settings, self._folder = recipe, recipe.evolve, folder
        name = "rules" if recipe.evolve.repairs else recipe.evolve.proposer  # which serve `--heal`
        self._proposer = Hook.find("evolve.proposer", name, PROPOSERS)
        self._given_lessons = given_lessons(recipe, folder)
        with open_run(recipe if is_gated else without_examples(recipe)) as run:
            self.archive = Archive.of(folder) or Archive(FORMAT, len(recipe.layers), run.tasks_digest)
            exam = checked_exam(run, trained=True).tasks if is_gated else ()
            self.budget = Budget(recipe, self.archive, len(exam))
            if self.archive.tasks != run.tasks_digest:
                raise InputError(
                    f"The tasks have changed since {folder} was started. "
                    "Restore them, or choose another --out.",
                    "tasks",
                )
            self.grader = grader_digest(run)
            if self.archive.switch_grader(self.grader):
                log.warning("The grader may have changed, so the gate uses none of its earlier scores.")
            check_search(run)
            if is_gated:
                doubt_the_exam(run, len(exam))

    @property
    def winner(self) -> Recipe:
        return self.archive.applied_to(self._base)

    def run(self, origin: StartPoint, steps: int, findings: Sequence[Finding] | None = None) -> None:
        """The rounds that are left from these weights. A model that trains goes on with the first winner."""
        archive, parent = self.archive, self.archive.winner
        if self._settings.parents:
            self._rank(origin)
        self._finish_round(origin)
        while not self._settings.parents and (not steps or archive.winner == parent):
            here = [r for r in archive.rounds if r.step == origin.step and (r.parent == parent or not steps)]
            here = [r for r in here if all(one.verdict != "untested" for one in r.candidates)]
            if len(here) >= self._settings.rounds or (here and not here[-1].candidates):
                return
            if not self._draft(origin, steps, findings):
                log.warning(
                    "The search has spent %d rollouts, and evolve.rollouts allows no more rounds.",
                    archive.rollouts,
                )
                return
            self._finish_round(origin)

    def _rank(self, origin: StartPoint) -> None:
        """Rounds whose candidates are ranked among each other. The best of them wait for the gate."""
        if any(one.step == origin.step and not one.strategy for one in self.archive.rounds):
            return
        with self._winner_at(origin) as (agent, model):
            population = Population(agent, self.budget, origin.step, model, self.save)
            final = population.evolve(self._proposer, self._lessons)
        self.archive.rounds.append(final)
        self._fit_to_budget(final)
        self.save()

    def _finish_round(self, origin: StartPoint) -> None:
        """Put the last round's waiting candidates through the gate, and adopt the best that passes."""
        if not (self.archive.rounds and (waiting := (last := self.archive.rounds[-1]).waiting)):
            return
        decisions = self._gate(waiting, origin, last.pairs, LEVEL)
        # Only a run that trains can be watched, and gone back on.
        passing = ("better", "provisional") if last.steps else ("better",)
        best = max(decisions, key=lambda one: (one.verdict == "better", one.verdict in passing, one.gain))
        leader = waiting[at := decisions.index(best)]
        more = self.budget.pairs_for([leader.id], last, 2 * last.pairs)
        if last.steps and _is_close(best) and more > last.pairs:  # there are always more seeds, but not tasks
            # It was picked among the others, so it has no more of the error rate than each of them had.
            (decisions[at],) = self._gate([leader], origin, more, LEVEL / len(waiting))
        for candidate, decision in zip(waiting, decisions, strict=True):
            candidate.decision, candidate.verdict = decision, decision.verdict
        leader.adopted = leader.verdict in passing
        self.save()
        for candidate in waiting:
            log.info("%s", describe_candidate(candidate))

    def save(self) -> None:
        self.archive.save(self._folder)
        if self._settings.parents:
            write_lessons(self._folder / LESSONS, self._lessons())

    @contextlib.contextmanager
    def _winner_at(self, origin: StartPoint) -> Iterator[tuple[Agent, ChatModel | None]]:
        """With the model that proposes."""
        with (
            open_run(self.winner) as run,
            agent_at(origin, run) as agent,
            open_proposer_model(run) as model,
        ):
            prepare_helpers(run)
            yield agent, model

    def _lessons(self) -> list[EditGain]:
        return [*self._given_lessons, *lessons_of(self.archive, self._base.env.name)]

    def _gate(
        self, candidates: Sequence[Candidate], origin: StartPoint, pairs: int, level: float
    ) -> list[Decision]:
        """Of the last round. What the sheets already hold is not played again."""
        parent, last, decisions = self.winner, self.archive.rounds[-1], []
        recipes = [parent, *(amended(parent, candidate.changes) for candidate in candidates)]
        with open_trial(recipes, origin, last.steps, pairs, level) as opened:
            trial = replace(opened, test=replace(opened.test, gives_up=bool(last.steps)))
            trial.baseline.sheet = self.archive.gate_scores(last.parent, last.step, last.steps)
            for candidate, arm in zip(candidates, trial.candidates, strict=True):
                arm.sheet = self.archive.gate_scores(candidate.id, last.step, last.steps)
                decisions.append(trial.decide(f"Candidate {candidate.id}", arm, self.save))
                played, candidate.measure = len(arm.sheet.scores), decisions[-1].measure
                candidate.score, candidate.testing = arm.sheet.mean(played), arm.sheet.usage
                candidate.parent_score = trial.baseline.sheet.mean(played)
        return decisions

    def _draft(self, origin: StartPoint, steps: int, findings: Sequence[Finding] | None) -> bool:
        """Whether the budget reached."""
        if not self.budget.reaches_to_a_round(origin.step, steps):
            return False
        with self._winner_at(origin) as (agent, model):
            try:
                drafted = RoundDrafter(agent, self.archive, origin.step, model).round(
                    self._proposer, steps, findings
                )
            except OutOfRollouts:
                return False
        self.archive.rounds.append(drafted)
        had_some = bool(drafted.waiting)
        self._fit_to_budget(drafted)
        self.save()
        for candidate in drafted.candidates:
            log.info("%s", describe_candidate(candidate))
        return bool(drafted.waiting) or not had_some

    def _fit_to_budget(self, drafted: Round) -> None:
        """With fewer pairs, and then with fewer candidates."""
        while waiting := drafted.waiting:
            drafted.pairs = self.budget.pairs_for(
                [one.id for one in waiting], drafted, self.budget.most_pairs
            )
            if drafted.pairs >= self.budget.fewest_pairs:
                return
            leave_untested(waiting[-1])


def _is_close(decision: Decision) -> bool:
    """Whether about twice the pairs would decide for it, if its gain held."""
    return decision.verdict == "undecided" and decision.gain >= -decision.interval[0]
