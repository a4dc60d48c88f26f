"""The one loop: diagnose, propose, test at the gate, archive."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from sapwood.chat.models import ChatModel
from sapwood.core.errors import InputError
from sapwood.core.finding import Finding
from sapwood.envs.options import open_model
from sapwood.evolve.drafting import Draft
from sapwood.evolve.probing import TRIES, OutOfRollouts, agent_at
from sapwood.evolve.proposers import PROPOSERS
from sapwood.evolve.telling import told
from sapwood.evolve.trial import DEFAULT_PAIRS, Origin, checked_exam, open_trial
from sapwood.recipes.loading import amended
from sapwood.recipes.settings import Recipe
from sapwood.runs.archive import FORMAT, Archive, Candidate, Round
from sapwood.stats.gate import FIRST_LOOK, LEVEL, Unit
from sapwood.train.agent import check_endpoint
from sapwood.train.pieces import Piece
from sapwood.train.training import checked_algorithms
from sapwood.train.venue import Venue, local_helper, open_venue

log = logging.getLogger(__name__)


class Search:
    """Its archive is in `folder`, and is saved whenever it grows."""

    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self._base, self._settings, self._folder = recipe, recipe.evolve, folder
        self.archive = Archive.of(folder) or Archive(FORMAT, len(recipe.layers))
        self._proposer = Piece("evolve.proposer", recipe.evolve.proposer, PROPOSERS, ())
        self._unit: Unit = "task" if recipe.evolve.frozen else "seed"
        with open_venue(recipe) as venue:
            self._exam_size = len(checked_exam(venue, trained=True).tasks)
            self._check(venue)

    @property
    def winner(self) -> Recipe:
        return amended(self._base, self.archive.changes)

    def run(self, origin: Origin, steps: int, findings: Sequence[Finding] | None = None) -> None:
        """The rounds that are left from these weights. A model that trains goes on with the first winner."""
        archive, parent = self.archive, self.archive.winner
        self.finish_round(origin)
        while self._settings.frozen or archive.winner == parent:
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
            self.finish_round(origin)

    def finish_round(self, origin: Origin) -> None:
        """Put the last round's waiting candidates through the gate, and adopt the best that passes."""
        if not (self.archive.rounds and (waiting := (last := self.archive.rounds[-1]).waiting)):
            return
        parent = self.winner
        recipes = [parent, *(amended(parent, candidate.changes) for candidate in waiting)]
        with open_trial(recipes, origin, last.steps, last.pairs, LEVEL) as trial:
            trial.baseline.sheet = self.archive.sheet(last.parent, last.step, last.steps)
            for candidate, arm in zip(waiting, trial.candidates, strict=True):
                arm.sheet = self.archive.sheet(candidate.id, last.step, last.steps)
                candidate.decision = trial.decide(f"Candidate {candidate.id}", arm, self.save)
                pairs = len(arm.sheet.scores)
                candidate.score, candidate.parent_score = (
                    arm.sheet.mean(pairs),
                    trial.baseline.sheet.mean(pairs),
                )
        decisions = [(candidate, candidate.decision) for candidate in waiting if candidate.decision]
        for candidate, decision in decisions:
            candidate.verdict = decision.verdict
        if passed := [pair for pair in decisions if pair[1].verdict == "better"]:
            max(passed, key=lambda pair: pair[1].gain)[0].adopted = True
        self.save()
        for candidate in waiting:
            log.info("%s", told(candidate))

    def save(self) -> None:
        self.archive.save(self._folder)

    def _draft(self, origin: Origin, steps: int, findings: Sequence[Finding] | None) -> bool:
        """Whether the budget reached."""
        if self._pairs_within_budget([self.winner], origin.step, steps) < self._fewest_pairs:
            return False
        with open_venue(self.winner) as venue, agent_at(origin, venue) as agent, self._model(venue) as model:
            venue.prepare_helpers()
            try:
                drafted = Draft(agent, self.archive, origin.step, model).round(
                    self._proposer, steps, findings
                )
            except OutOfRollouts:
                return False
        self.archive.rounds.append(drafted)
        had_some = bool(drafted.waiting)
        self._fit_to_budget(drafted)
        self.save()
        for candidate in drafted.candidates:
            log.info("%s", told(candidate))
        return bool(drafted.waiting) or not had_some

    def _fit_to_budget(self, drafted: Round) -> None:
        """With fewer pairs, and then with fewer candidates."""
        while waiting := drafted.waiting:
            recipes = [amended(self.winner, candidate.changes) for candidate in waiting]
            drafted.pairs = self._pairs_within_budget(recipes, drafted.step, drafted.steps)
            if drafted.pairs >= self._fewest_pairs:
                return
            _leave_untested(waiting[-1])

    def _pairs_within_budget(self, candidates: Sequence[Recipe], step: int, steps: int) -> int:
        left, parent = self._settings.rollouts - self.archive.rollouts, self.winner
        known = len(self.archive.sheet(self.archive.winner, step, steps).scores)

        def cost(pairs: int) -> int:
            theirs = sum(self._cost_of_a_pair(recipe, steps) for recipe in candidates)
            return pairs * theirs + max(0, pairs - known) * self._cost_of_a_pair(parent, steps)

        return next((pairs for pairs in range(self._most_pairs, 0, -1) if cost(pairs) <= left), 0)

    def _cost_of_a_pair(self, recipe: Recipe, steps: int) -> int:
        """To one of its sides."""
        tasks = min(self._exam_size, recipe.eval.tasks) if steps else 1
        return steps * recipe.algorithm.episodes_per_step + tasks * recipe.eval.samples

    @property
    def _most_pairs(self) -> int:
        pairs = self._settings.pairs or DEFAULT_PAIRS[self._unit]
        return min(pairs, self._exam_size) if self._unit == "task" else pairs

    @property
    def _fewest_pairs(self) -> int:
        return min(self._most_pairs, FIRST_LOOK[self._unit])

    def check_budget(self, steps: int) -> None:
        """Refuse one that could not test a single candidate."""
        least = (
            2 * self._fewest_pairs * self._cost_of_a_pair(self._base, steps)
            + 2 * TRIES * self._settings.tasks
        )
        if self._settings.rollouts < least:
            raise InputError(
                f"To test one candidate takes {least} rollouts. Raise evolve.rollouts, or lower evolve.steps."
            )

    def _check(self, venue: Venue) -> None:
        check_endpoint(self._base, self._base.model)
        if self._settings.frozen:
            venue.require("train")
            venue.require(self._base.eval.split)
        else:
            checked_algorithms(venue)
        if self._settings.variants and len(venue.arenas) > 1:
            raise InputError(
                "evolve.variants are the options of one environment. Leave them out, or env.mix."
            )
        for options in self._settings.combinations:
            venue.variant(venue.arenas[0], options)
        with self._model(venue) as model:
            if model and self._settings.model and self._settings.model.url:  # a local one is slow to load
                venue.wait(model.prepare())

    @contextlib.contextmanager
    def _model(self, venue: Venue) -> Iterator[ChatModel | None]:
        """A local one is loaded when it is first asked, and freed before the gate."""
        model = open_model("model", named, local_helper) if (named := self._settings.model) else None
        try:
            yield model
        finally:
            if model:
                venue.wait(model.close())


def _leave_untested(candidate: Candidate) -> None:
    candidate.verdict, candidate.problem = "untested", "evolve.rollouts does not reach to its test."
