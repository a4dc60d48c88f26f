"""The search's loop: findings, proposals, admission, screening, the gate, and the archive."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from sapwood.algorithms.recipe_function import RecipeFunction
from sapwood.chat.models import ChatModel
from sapwood.config.loader import amended
from sapwood.config.settings import Recipe
from sapwood.core.errors import InputError
from sapwood.core.finding import Finding
from sapwood.evolve.budget import Budget, OutOfRollouts
from sapwood.evolve.candidates.drafter import RoundDrafter
from sapwood.evolve.candidates.proposer_model import open_proposer_model
from sapwood.evolve.describe import log_candidates
from sapwood.evolve.experiments.eval_set import checked_eval_set
from sapwood.evolve.experiments.start_point import StartPoint, open_agent_at
from sapwood.evolve.experiments.trial import open_trial
from sapwood.evolve.harnesses.population import Population
from sapwood.evolve.preflight import check_search, warn_about_eval_set
from sapwood.evolve.proposers import CHECKS, PROPOSERS
from sapwood.runs.archive import FORMAT, Archive, Candidate, Round
from sapwood.runs.lessons import LESSONS, EditGain, given_lessons, lessons_of, write_lessons
from sapwood.runtime.agent import Agent
from sapwood.runtime.examples import without_examples
from sapwood.runtime.lifecycle import open_run, prepare_helpers
from sapwood.stats.gate import LEVEL, Decision
from sapwood.train.grader_changes import grader_digest

log = logging.getLogger(__name__)


class RecipeSearch:
    """A search for changes to a recipe. Its whole state is the archive in `folder`, saved as it grows.

    Without `uses_gate` it only keeps the archive, for the repairs of a world.
    """

    def __init__(self, recipe: Recipe, folder: Path, *, uses_gate: bool = True) -> None:
        self._original = recipe
        self._settings = recipe.evolve
        self._folder = folder
        # Repairs have a loop of their own, so under `--heal` such a recipe is searched by the rules.
        proposer = "rules" if recipe.evolve.repairs else recipe.evolve.proposer
        self._proposer = RecipeFunction.find("evolve.proposer", proposer, PROPOSERS)
        if proposer in CHECKS:
            CHECKS[proposer](recipe)
        self._given_lessons = given_lessons(recipe, folder)

        with open_run(recipe if uses_gate else without_examples(recipe)) as run:
            empty_archive = Archive(FORMAT, own_layers=len(recipe.layers), tasks=run.tasks_digest)
            self.archive = Archive.of(folder) or empty_archive
            eval_set_size = len(checked_eval_set(run, trained=True).tasks) if uses_gate else 0
            self.budget = Budget(recipe, self.archive, eval_set_size)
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
            if uses_gate:
                warn_about_eval_set(run, eval_set_size)

    @property
    def winner(self) -> Recipe:
        """The recipe with every change that has been adopted so far."""
        return self.archive.applied_to(self._original)

    def run_rounds(self, start: StartPoint, steps: int, findings: Sequence[Finding] | None = None) -> None:
        """Run the rounds that are left from the weights at `start`. Each arm trains for `steps` at the gate.

        `findings` are those of a training run. Without them, each round makes its own.
        """
        if self._settings.parents:
            self._rank_harnesses(start)
            self._gate_last_round(start)
            return

        parent = self.archive.winner
        self._gate_last_round(start)  # an interruption may have left candidates waiting
        while self._wants_another_round(start.step, steps, parent):
            try:
                self._draft_round(start, steps, findings)
            except OutOfRollouts:
                log.warning(
                    "The search has spent %d rollouts, and evolve.rollouts allows no more rounds.",
                    self.archive.rollouts,
                )
                return
            self._gate_last_round(start)

    def _draft_round(self, start: StartPoint, steps: int, findings: Sequence[Finding] | None) -> None:
        """Add a round of candidates to the archive. Raises `OutOfRollouts` if none can be tested."""
        if not self.budget.affords_a_round(start.step, steps):
            raise OutOfRollouts

        with self._open_winner(start) as (agent, proposer_model):
            # Findings: the winner so far plays development tasks, and the doctor reads its episodes.
            drafter = RoundDrafter(agent, self.archive, start.step, proposer_model)
            if findings is None:
                findings = drafter.diagnose()

            # Proposals: the proposer turns that evidence into changes, the most promising first.
            proposals = drafter.propose(self._proposer, findings)

            # Admission refuses a change that is invalid or touches what is measured. Screening plays a
            # change's layers, and drops it if they leave nothing to learn. What is left waits for the gate.
            new_round = drafter.admit_and_screen(proposals, findings, steps)

        # Adding the round fits it to the budget, which may leave none of its candidates to be tested.
        had_candidates = bool(new_round.waiting)
        self._add_round(new_round)
        log_candidates(new_round.candidates)
        if had_candidates and not new_round.waiting:
            raise OutOfRollouts

    def _gate_last_round(self, start: StartPoint) -> None:
        """Put the last round's waiting candidates through the gate, and adopt the best that passes."""
        if not self.archive.rounds or not self.archive.rounds[-1].waiting:
            return
        last_round = self.archive.rounds[-1]
        candidates = last_round.waiting
        trains = last_round.steps > 0
        # Only a run that trains can be watched and rolled back, so only it can take a provisional change.
        passing = ("better", "provisional") if trains else ("better",)

        # Gate: each candidate is compared with its parent, on the same tasks and seeds.
        decisions = self._compare(candidates, last_round, start, last_round.pairs, LEVEL)
        best = max(decisions, key=lambda decision: _merit(decision, passing))
        leader_index = decisions.index(best)
        leader = candidates[leader_index]

        # A close call gets up to twice the pairs. There are always more seeds, but not more tasks.
        more_pairs = self.budget.affordable_pairs([leader], last_round, 2 * last_round.pairs)
        if trains and _is_close(best) and more_pairs > last_round.pairs:
            # It was picked among the others, so it has no more of the error rate than each of them had.
            level = LEVEL / len(candidates)
            (decisions[leader_index],) = self._compare([leader], last_round, start, more_pairs, level)

        # Archive: every verdict is kept, and an adopted candidate is the parent of the next round.
        for candidate, decision in zip(candidates, decisions, strict=True):
            candidate.decision = decision
            candidate.verdict = decision.verdict
        leader.adopted = leader.verdict in passing
        self.save()
        log_candidates(candidates)

    def save(self) -> None:
        self.archive.save(self._folder)
        if self._settings.parents:
            write_lessons(self._folder / LESSONS, self._lessons())

    def _wants_another_round(self, step: int, steps: int, parent: int) -> bool:
        rounds = [past for past in self.archive.rounds if past.step == step]
        if steps:
            # A model that trains goes on with its first winner. A frozen one builds on each winner.
            if self.archive.winner != parent:
                return False
            rounds = [past for past in rounds if past.parent == parent]
        # A round that the budget cut short does not count, so that a resume with more can repeat it.
        rounds = [past for past in rounds if not _has_untested(past)]
        proposer_is_exhausted = bool(rounds) and not rounds[-1].candidates
        return len(rounds) < self._settings.rounds and not proposer_is_exhausted

    def _rank_harnesses(self, start: StartPoint) -> None:
        """Run rounds whose candidates are ranked among each other, and add one that has the best of them."""
        # Only the round of finalists has no strategy. If it is there, the ranking ended before an
        # interruption.
        has_finalists = any(past.step == start.step and not past.strategy for past in self.archive.rounds)
        if has_finalists:
            return
        with self._open_winner(start) as (agent, proposer_model):
            population = Population(agent, self.budget, start.step, proposer_model, self.save)
            finalists = population.evolve(self._proposer, self._lessons)
        self._add_round(finalists)

    def _add_round(self, new_round: Round) -> None:
        self.archive.rounds.append(new_round)
        self.budget.fit(new_round)
        self.save()

    def _compare(
        self, candidates: Sequence[Candidate], of_round: Round, start: StartPoint, pairs: int, level: float
    ) -> list[Decision]:
        """Test each candidate against the winner so far. Scores that the archive has are not played again."""
        parent = self.winner
        recipes = [parent, *(amended(parent, candidate.changes) for candidate in candidates)]
        steps = of_round.steps
        decisions = []
        # A pair of training runs is costly, so a candidate that is not ahead at an early look is given up.
        with open_trial(recipes, start, steps, pairs, level, gives_up=steps > 0) as trial:
            # The arms write straight into the archive's records, so each `save` keeps what they have played.
            trial.baseline.results = self.archive.gate_scores(of_round.parent, of_round.step, steps)
            for candidate, arm in zip(candidates, trial.candidates, strict=True):
                arm.results = self.archive.gate_scores(candidate.id, of_round.step, steps)
                decision = trial.decide(f"Candidate {candidate.id}", arm, self.save)
                decisions.append(decision)

                pairs_played = len(arm.results.scores)
                candidate.score = arm.results.mean(pairs_played)
                candidate.parent_score = trial.baseline.results.mean(pairs_played)
                candidate.measure = decision.measure
                candidate.testing = arm.results.usage
        return decisions

    @contextlib.contextmanager
    def _open_winner(self, start: StartPoint) -> Iterator[tuple[Agent, ChatModel | None]]:
        """Open the winner so far with the weights at `start`, and the proposer's model."""
        with (
            open_run(self.winner) as run,
            open_agent_at(start, run) as agent,
            open_proposer_model(run) as proposer_model,
        ):
            prepare_helpers(run)
            yield agent, proposer_model

    def _lessons(self) -> list[EditGain]:
        return [*self._given_lessons, *lessons_of(self.archive, self._original.env.name)]


def _merit(decision: Decision, passing: Sequence[str]) -> tuple[bool, bool, float]:
    """Order decisions by their verdict first, and then by their gain."""
    return decision.verdict == "better", decision.verdict in passing, decision.gain


def _is_close(decision: Decision) -> bool:
    """Return whether about twice the pairs would decide for the candidate, if its gain held."""
    low, _ = decision.interval
    return decision.verdict == "undecided" and decision.gain >= -low


def _has_untested(past: Round) -> bool:
    return any(candidate.verdict == "untested" for candidate in past.candidates)
