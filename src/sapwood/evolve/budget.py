"""The search's budget of rollouts, and how much of the gate it still pays for."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.config.loader import amended
from sapwood.config.settings import Recipe
from sapwood.config.stages import stages_of
from sapwood.core.errors import InputError
from sapwood.evolve.experiments.start_point import MAX_GATE_STEPS
from sapwood.evolve.experiments.trial import DEFAULT_PAIRS
from sapwood.runs.archive import Archive, Candidate, Round
from sapwood.stats.gate import FIRST_LOOK, Unit

SAMPLES_PER_TASK = 8  # in a diagnosis, and in a screening
FINALISTS = 2  # the harnesses that a ranking sends to the gate


class OutOfRollouts(Exception):
    """`evolve.rollouts` does not cover the episodes that were about to be played."""


@dataclass(frozen=True)
class Budget:
    """`evolve.rollouts`, less what the archive says has been spent."""

    recipe: Recipe  # as it was given
    archive: Archive
    eval_set_size: int

    @property
    def max_pairs(self) -> int:
        pairs = self.recipe.evolve.pairs or DEFAULT_PAIRS[self._unit]
        return min(pairs, self.eval_set_size) if self._unit == "task" else pairs

    @property
    def min_pairs(self) -> int:
        return min(self.max_pairs, FIRST_LOOK[self._unit])

    @property
    def gate_reserve(self) -> int:
        """The rollouts that a ranking of harnesses must leave for its finalists and their parent."""
        return (1 + FINALISTS) * self.max_pairs * self.recipe.eval.samples

    @property
    def search_steps(self) -> range:
        """The training steps after which there is a search."""
        settings = self.recipe.evolve
        end = 1 if settings.frozen else self.recipe.steps
        return range(0, end, settings.every or self.recipe.steps)

    def ranking_allowance(self, step: int) -> int:
        """Return the rollouts that the rankings up to `step` may spend together."""
        # One ranking would take all that there is, so each gets an equal share.
        searches_so_far = sum(search_step <= step for search_step in self.search_steps)
        return self.recipe.evolve.rollouts * searches_so_far // len(self.search_steps)

    def gate_steps(self, step: int) -> int:
        """Return how many steps each arm trains at the gate, in the search that follows `step`."""
        if not self.recipe.evolve.trains_at_the_gate:
            return 0
        return self.recipe.evolve.steps or min(MAX_GATE_STEPS, self.recipe.steps - step)

    def check(self, steps: int) -> None:
        """Refuse a budget that could not test a single candidate."""
        settings = self.recipe.evolve
        if settings.parents:
            # The first version and one child play the ranking tasks.
            ranking = 2 * settings.ranking_tasks * self.recipe.eval.samples
            needed = (settings.tasks + ranking + self.gate_reserve) * len(self.search_steps)
        else:
            diagnosis_and_screening = 2 * SAMPLES_PER_TASK * settings.tasks
            both_arms = 2 * self.min_pairs * self._rollouts_per_pair(self.recipe, 0, steps)
            needed = diagnosis_and_screening + both_arms
        if settings.rollouts < needed:
            key = "steps" if settings.trains_at_the_gate else "pairs"
            raise InputError(
                f"To test one candidate takes {needed} rollouts. "
                f"Raise evolve.rollouts, or lower evolve.{key}."
            )

    def affords_a_round(self, step: int, steps: int) -> bool:
        """Return whether the gate could test one more candidate that costs what its parent does."""
        parent_pairs = self._unplayed_pairs(self.archive.winner, step, steps, self.min_pairs)
        cost = (self.min_pairs + parent_pairs) * self._rollouts_per_pair(self._winner, step, steps)
        return cost <= self._rollouts_left

    def affordable_pairs(self, candidates: Sequence[Candidate], of_round: Round, limit: int) -> int:
        """Return how many pairs each of these candidates can have in all, up to `limit`."""
        step = of_round.step
        steps = of_round.steps
        parent = self._winner
        recipes = {of_round.parent: parent}
        recipes |= {candidate.id: amended(parent, candidate.changes) for candidate in candidates}
        prices = {arm: self._rollouts_per_pair(recipe, step, steps) for arm, recipe in recipes.items()}
        # An arm pays only for the pairs that it has not played yet, so this is no simple division.
        for pairs in range(limit, 0, -1):
            cost = sum(price * self._unplayed_pairs(arm, step, steps, pairs) for arm, price in prices.items())
            if cost <= self._rollouts_left:
                return pairs
        return 0

    def fit(self, new_round: Round) -> None:
        """Fit a round's gate into what is left, first with fewer pairs and then with fewer candidates."""
        while waiting := new_round.waiting:
            new_round.pairs = self.affordable_pairs(waiting, new_round, self.max_pairs)
            if new_round.pairs >= self.min_pairs:
                return
            mark_untested(waiting[-1])  # proposers give their most promising ideas first

    def _unplayed_pairs(self, arm: int, step: int, steps: int, pairs: int) -> int:
        played = len(self.archive.gate_scores(arm, step, steps).scores)
        return max(0, pairs - played)

    def _rollouts_per_pair(self, recipe: Recipe, step: int, steps: int) -> int:
        """Return what one arm spends on a pair, if it trains for `steps` from `step` and is then scored."""
        last_step = step + steps
        # The gate may train past the end of the run, and each stage has its own number of episodes per step.
        stages = stages_of(amended(recipe, {"steps": max(recipe.steps, last_step)}))
        training = sum(
            stage.recipe.algorithm.episodes_per_step
            for stage in stages
            for number in stage.steps
            if step < number <= last_step
        )
        # A frozen model's pair is a single task.
        tasks = min(self.eval_set_size, recipe.eval.tasks) if steps else 1
        return training + tasks * recipe.eval.samples

    @property
    def _rollouts_left(self) -> int:
        return self.recipe.evolve.rollouts - self.archive.rollouts

    @property
    def _winner(self) -> Recipe:
        return self.archive.applied_to(self.recipe)

    @property
    def _unit(self) -> Unit:
        return "seed" if self.recipe.evolve.trains_at_the_gate else "task"


def mark_untested(candidate: Candidate) -> None:
    """Record that the budget ran out before this candidate's turn."""
    candidate.verdict = "untested"
    candidate.problem = "evolve.rollouts does not cover its test."
