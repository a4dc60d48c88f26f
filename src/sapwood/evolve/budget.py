"""How much of the gate `evolve.rollouts` still pays for."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.config.loader import amended
from sapwood.config.settings import Recipe
from sapwood.config.stages import stages_of
from sapwood.core.errors import InputError
from sapwood.evolve.candidates.probe import TRIES
from sapwood.evolve.experiments.start_point import MOST_STEPS
from sapwood.evolve.experiments.trial import DEFAULT_PAIRS
from sapwood.runs.archive import Archive, Candidate, Round
from sapwood.stats.gate import FIRST_LOOK, Unit

FINALISTS = 2


@dataclass(frozen=True)
class Budget:
    recipe: Recipe  # as it was given
    archive: Archive
    exam_size: int

    @property
    def most_pairs(self) -> int:
        pairs = self.recipe.evolve.pairs or DEFAULT_PAIRS[self._unit]
        return min(pairs, self.exam_size) if self._unit == "task" else pairs

    @property
    def fewest_pairs(self) -> int:
        return min(self.most_pairs, FIRST_LOOK[self._unit])

    @property
    def for_the_final(self) -> int:
        """What a ranking of harnesses leaves for the gate."""
        return (1 + FINALISTS) * self.most_pairs * self.recipe.eval.samples

    @property
    def stops(self) -> range:
        """The steps after which there is a search."""
        settings, steps = self.recipe.evolve, self.recipe.steps
        return range(0, 1 if settings.frozen else steps, settings.every or steps)

    def up_to(self, step: int) -> int:
        """For the rankings so far. One would take all that there is, so each gets an equal share."""
        return self.recipe.evolve.rollouts * sum(stop <= step for stop in self.stops) // len(self.stops)

    def horizon(self, stop: int) -> int:
        """How long each side trains at the gate, from this one of the `stops` on."""
        if not self.recipe.evolve.trains_at_the_gate:
            return 0
        return self.recipe.evolve.steps or min(MOST_STEPS, self.recipe.steps - stop)

    def check(self, steps: int) -> None:
        """Refuse one that could not test a single candidate."""
        settings = self.recipe.evolve
        least = 2 * self.fewest_pairs * self._price(self.recipe, 0, steps) + 2 * TRIES * settings.tasks
        if settings.parents:
            least = (
                self.for_the_final + settings.tasks + 2 * settings.ranking_tasks * self.recipe.eval.samples
            )
            least *= len(self.stops)
        if settings.rollouts < least:
            raise InputError(
                f"To test one candidate takes {least} rollouts. Raise evolve.rollouts, "
                f"or lower evolve.{'steps' if settings.trains_at_the_gate else 'pairs'}."
            )

    def reaches_to_a_round(self, step: int, steps: int) -> bool:
        """With one candidate that costs what its parent does."""
        unplayed = self.fewest_pairs + self._unplayed(self.archive.winner, step, steps, self.fewest_pairs)
        return unplayed * self._price(self._parent, step, steps) <= self._left

    def pairs_for(self, candidates: Sequence[int], drafted: Round, most: int) -> int:
        """How many pairs these candidates of a round can have, those that they have had included."""
        parent, step, steps = self._parent, drafted.step, drafted.steps
        recipes = {one.id: amended(parent, one.changes) for one in drafted.candidates if one.id in candidates}
        prices = {
            side: self._price(one, step, steps) for side, one in {drafted.parent: parent, **recipes}.items()
        }

        def cost(pairs: int) -> int:
            return sum(price * self._unplayed(side, step, steps, pairs) for side, price in prices.items())

        return next((pairs for pairs in range(most, 0, -1) if cost(pairs) <= self._left), 0)

    def _unplayed(self, side: int, step: int, steps: int, pairs: int) -> int:
        return max(0, pairs - len(self.archive.gate_scores(side, step, steps).scores))

    def _price(self, recipe: Recipe, step: int, steps: int) -> int:
        """Of a pair, to one of its sides."""
        tasks = min(self.exam_size, recipe.eval.tasks) if steps else 1
        stages = stages_of(amended(recipe, {"steps": max(recipe.steps, step + steps)}))
        trained = sum(
            stage.recipe.algorithm.episodes_per_step
            for stage in stages
            for number in stage.steps
            if step < number <= step + steps
        )
        return trained + tasks * recipe.eval.samples

    @property
    def _left(self) -> int:
        return self.recipe.evolve.rollouts - self.archive.rollouts

    @property
    def _parent(self) -> Recipe:
        return self.archive.applied_to(self.recipe)

    @property
    def _unit(self) -> Unit:
        return "seed" if self.recipe.evolve.trains_at_the_gate else "task"


def leave_untested(candidate: Candidate) -> None:
    candidate.verdict, candidate.problem = "untested", "evolve.rollouts does not reach to its test."
