"""Watching a run that trains with a provisional change, and undoing that change if the run collapses."""

import contextlib
import logging
from statistics import fmean

from sapwood.config.settings import Recipe
from sapwood.core.errors import RunError
from sapwood.evolve.describe import describe_score
from sapwood.evolve.experiments.arms import EvalSet, score_tasks
from sapwood.evolve.experiments.start_point import StartPoint, agent_at
from sapwood.evolve.search import Search
from sapwood.runs.archive import Candidate, Round
from sapwood.runs.folder import RunFolder
from sapwood.runs.records import Summary
from sapwood.runtime.lifecycle import open_run, prepare_helpers
from sapwood.stats.gate import has_fallen_behind
from sapwood.train.launch import train_in
from sapwood.train.progress import OnStep, Pause, StepReport

log = logging.getLogger(__name__)


class Undone(Exception):
    """The run has gone back to before a provisional change, and the search has another winner."""


class _CheckIsDue(Pause):
    pass


class CollapseMonitor:
    """It scores the run on the gate's tasks. Training rewards would not do, as layers move them."""

    def __init__(self, search: Search, run: RunFolder) -> None:
        self._search, self._archive, self._run = search, search.archive, run

    def train(self, recipe: Recipe, on_step: OnStep | None, *, same_tasks: bool = True) -> Summary:
        """As `train_in` does. It checks when that is due, and whenever the run pauses or stops."""
        if not (watched := self._watched):
            return train_in(self._run, recipe, on_step, same_tasks=same_tasks)
        self._run.pin_checkpoint_before(watched[0].step + 1)
        if self._is_due(self._done):  # an interruption came between the step and its check
            self.check()
        step = self._done

        def pausing(report: StepReport) -> None:
            nonlocal step
            step = report.step
            if on_step:
                on_step(report)
            if self._is_due(step):
                raise _CheckIsDue

        while True:
            try:
                return train_in(self._run, recipe, pausing, same_tasks=same_tasks)
            except _CheckIsDue:
                self.check(step)
            except Pause:
                self.check(step)
                raise
            except RunError:  # a collapse can stop a run, by leaving it nothing to learn from
                with contextlib.suppress(RunError):
                    self.check()
                raise

    def check(self, step: int | None = None) -> None:
        """Of the last checkpoint. Raises `Undone` if it has collapsed."""
        if not (watched := self._watched):
            return
        step = step or self._done
        adopted_in, winner = self._archive.lineage[-1]
        if step <= adopted_in.step or step in winner.watched:
            return
        drafted, candidate = watched
        without = self._score_without(drafted, candidate)
        scores = self._scores(
            step, self._archive.gate_scores(drafted.parent, drafted.step, drafted.steps).floor
        )
        score = winner.watched[step] = fmean(scores)
        told = describe_score(score, candidate.measure)
        if has_fallen_behind(scores, without):
            parents = describe_score(without, candidate.measure)
            self._undo(candidate, f"After step {step} the run had {told}, against {parents} without it.")
        self._search.save()
        log.info("After step %d the run has %s, so candidate %d stays.", step, told, candidate.id)

    def finish_undoing(self) -> None:
        """The archive is told first and last, so a kill leaves this to do again."""
        if not (undone := self._archive.being_undone):
            return
        origin = StartPoint.before(min(one.step for one, _ in undone) + 1, self._run)
        for _, candidate in undone:
            candidate.adopted = False
        for _, candidate in self._archive.lineage:
            candidate.watched = {
                step: score for step, score in candidate.watched.items() if step <= origin.step
            }
        self._run.roll_back(origin.step, self._search.winner)
        self._search.save()
        log.info("Going on from step %d without candidate %d.", origin.step, undone[0][1].id)

    def _undo(self, candidate: Candidate, evidence: str) -> None:
        log.warning("Undoing candidate %d. %s", candidate.id, evidence)
        for _, adopted in self._archive.lineage:
            if adopted.id > candidate.id:
                adopted.verdict, adopted.problem = "undone", f"It built on candidate {candidate.id}."
        candidate.verdict, candidate.problem = "undone", evidence
        self._search.save()
        self.finish_undoing()
        raise Undone

    def _is_due(self, step: int) -> bool:
        """When the run has trained as long as the gate did, twice as long and so on, and at its end."""
        adopted_in, winner = self._archive.lineage[-1]
        times, rest = divmod(step - adopted_in.step, adopted_in.steps or 1)
        is_doubled = times > 0 and not rest and times.bit_count() == 1
        return (is_doubled or step == self._search.budget.recipe.steps) and step not in winner.watched

    def _score_without(self, drafted: Round, candidate: Candidate) -> float:
        """The parent's at the gate. A run that has not come so far may still be where it began."""
        assert candidate.parent_score is not None
        if self._done < drafted.step + drafted.steps and drafted.success is not None:
            return min(candidate.parent_score, drafted.success)
        return candidate.parent_score

    def _scores(self, step: int, floor: float) -> list[float]:
        recipe = self._search.winner
        with open_run(recipe) as run, agent_at(StartPoint.before(step + 1, self._run), run) as agent:
            prepare_helpers(run)
            tasks = EvalSet.of(run).paper(-step, recipe.eval.tasks)
            return score_tasks(agent, tasks, f"watch {step}", floor).known_means

    @property
    def _watched(self) -> tuple[Round, Candidate] | None:
        """The last provisional change of the lineage."""
        provisional = [pair for pair in self._archive.lineage if pair[1].verdict == "provisional"]
        return provisional[-1] if provisional else None

    @property
    def _done(self) -> int:
        return self._run.last_intact_checkpoint()
