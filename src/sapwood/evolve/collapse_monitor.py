"""Scoring a run that trains with a provisional change, and undoing that change if the run collapses."""

import contextlib
import logging
from statistics import fmean

from sapwood.config.settings import Recipe
from sapwood.core.errors import RunError
from sapwood.evolve.describe import describe_score
from sapwood.evolve.experiments.eval_set import EvalSet, score_tasks
from sapwood.evolve.experiments.start_point import StartPoint, open_agent_at
from sapwood.evolve.search import RecipeSearch
from sapwood.runs.archive import Candidate, Round
from sapwood.runs.folder import RunFolder
from sapwood.runs.records import Summary
from sapwood.runtime.lifecycle import open_run, prepare_helpers
from sapwood.stats.gate import has_fallen_behind
from sapwood.train.launch import train_in
from sapwood.train.progress import OnStep, Pause, StepReport

log = logging.getLogger(__name__)


class ChangeUndone(Exception):
    """The run has been rolled back to before a provisional change, and the search has another winner."""


class _CheckIsDue(Pause):
    """Pauses training, so that the run leaves a checkpoint to score."""


class CollapseMonitor:
    """Trains the run in `folder`, and scores it on the gate's tasks while a provisional change is in force.

    Training rewards would not do, because layers move them.
    """

    def __init__(self, search: RecipeSearch, folder: RunFolder) -> None:
        self._search = search
        self._archive = search.archive
        self._folder = folder

    def train(self, recipe: Recipe, on_step: OnStep | None, *, same_tasks: bool = True) -> Summary:
        """Train as `train_in` does, with a check whenever one is due and whenever the run pauses or stops."""
        provisional = self._last_provisional()
        if not provisional:
            return train_in(self._folder, recipe, on_step, same_tasks=same_tasks)
        adopted_in, _ = provisional
        self._folder.pin_checkpoint_before(adopted_in.step + 1)  # an undo goes back to it
        if self._is_due(self._steps_done):  # an interruption came between the step and its check
            self.check()
        step = self._steps_done

        def pause_if_due(report: StepReport) -> None:
            nonlocal step
            step = report.step
            if on_step:
                on_step(report)
            if self._is_due(step):
                raise _CheckIsDue

        while True:
            try:
                return train_in(self._folder, recipe, pause_if_due, same_tasks=same_tasks)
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
        """Score the checkpoint of `step`, by default the last. Raises `ChangeUndone` if it has collapsed."""
        provisional = self._last_provisional()
        if not provisional:
            return
        step = step or self._steps_done
        # The scores are stored with the newest winner, which need not be the provisional one.
        winner_round, winner = self._archive.lineage[-1]
        if step <= winner_round.step or step in winner.watched:
            return

        adopted_in, candidate = provisional
        baseline = self._baseline_score(adopted_in, candidate)
        parent_results = self._archive.gate_scores(adopted_in.parent, adopted_in.step, adopted_in.steps)
        scores = self._score_checkpoint(step, parent_results.floor)
        winner.watched[step] = fmean(scores)

        score_text = describe_score(fmean(scores), candidate.measure)
        if has_fallen_behind(scores, baseline):
            baseline_text = describe_score(baseline, candidate.measure)
            evidence = f"After step {step} the run had {score_text}, against {baseline_text} without it."
            self._undo(candidate, evidence)
            raise ChangeUndone
        self._search.save()
        log.info("After step %d the run has %s, so candidate %d stays.", step, score_text, candidate.id)

    def finish_undoing(self) -> None:
        """Roll the run back to before the changes that the archive has marked as undone, if there are any."""
        undone = self._archive.being_undone
        if not undone:
            return
        first_round_step = min(adopted_in.step for adopted_in, _ in undone)
        start = StartPoint.before(first_round_step + 1, self._folder)
        for _, candidate in undone:
            candidate.adopted = False
        for _, candidate in self._archive.lineage:
            # The later steps will be trained again, and must then be scored again.
            watched = candidate.watched
            candidate.watched = {step: score for step, score in watched.items() if step <= start.step}
        # The archive is saved only after the rollback, so a kill in between leaves this to be done again.
        self._folder.roll_back(start.step, self._search.winner)
        self._search.save()
        _, first_undone = undone[0]
        log.info("Going on from step %d without candidate %d.", start.step, first_undone.id)

    def _undo(self, candidate: Candidate, evidence: str) -> None:
        log.warning("Undoing candidate %d. %s", candidate.id, evidence)
        # Ids grow with time, so the winners with higher ones were tested on top of this change.
        for _, adopted in self._archive.lineage:
            if adopted.id > candidate.id:
                adopted.verdict = "undone"
                adopted.problem = f"It built on candidate {candidate.id}."
        candidate.verdict = "undone"
        candidate.problem = evidence
        # The verdicts are saved before the rollback, so that a resume finds it still to be done.
        self._search.save()
        self.finish_undoing()

    def _is_due(self, step: int) -> bool:
        """A check is due after as many steps as the gate trained, twice as many and so on, and at the end."""
        adopted_in, winner = self._archive.lineage[-1]
        multiple, remainder = divmod(step - adopted_in.step, adopted_in.steps or 1)
        is_power_of_two = multiple > 0 and remainder == 0 and multiple.bit_count() == 1
        is_last_step = step == self._search.budget.recipe.steps
        return (is_power_of_two or is_last_step) and step not in winner.watched

    def _baseline_score(self, adopted_in: Round, candidate: Candidate) -> float:
        """Return the score that the run would have without the change, which is its parent's at the gate."""
        assert candidate.parent_score is not None
        # A run that has not trained as long as the gate did may still be where it began.
        if self._steps_done < adopted_in.step + adopted_in.steps and adopted_in.success is not None:
            return min(candidate.parent_score, adopted_in.success)
        return candidate.parent_score

    def _score_checkpoint(self, step: int, floor: float) -> list[float]:
        recipe = self._search.winner
        with (
            open_run(recipe) as run,
            open_agent_at(StartPoint.before(step + 1, self._folder), run) as agent,
        ):
            prepare_helpers(run)
            # The gate numbers its samples from 0 up, so a negative number draws a fresh one.
            tasks = EvalSet.of(run).sample(-step, recipe.eval.tasks)
            return score_tasks(agent, tasks, f"watch {step}", floor).known_means

    def _last_provisional(self) -> tuple[Round, Candidate] | None:
        for adopted_in, candidate in reversed(self._archive.lineage):
            if candidate.verdict == "provisional":
                return adopted_in, candidate
        return None

    @property
    def _steps_done(self) -> int:
        return self._folder.last_intact_checkpoint()
