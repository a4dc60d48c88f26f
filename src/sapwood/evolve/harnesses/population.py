"""Rounds in which any version of the harness may be the parent, and children are ranked among each other."""

import functools
import logging
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from sapwood.algorithms.recipe_function import RecipeFunction
from sapwood.chat.models import ChatModel
from sapwood.config.evolve import Strategy
from sapwood.config.loader import amended
from sapwood.config.settings import Recipe
from sapwood.core.digest import derive_seed
from sapwood.core.errors import InputError, RunError
from sapwood.core.usage import Usage, metered
from sapwood.evolve.budget import FINALISTS, Budget, OutOfRollouts, mark_untested
from sapwood.evolve.candidates.drafter import RoundDrafter, RoundSpec
from sapwood.evolve.candidates.probe import development_datasets
from sapwood.evolve.candidates.proposer_model import ask_model
from sapwood.evolve.describe import describe_score, log_candidates
from sapwood.evolve.experiments.eval_set import EnvTask, score_tasks
from sapwood.evolve.harnesses import meta
from sapwood.evolve.harnesses.selection import (
    VersionScores,
    best_first,
    lower_bound,
    pick_parent,
    task_means,
)
from sapwood.rollout.task_order import TaskDataset
from sapwood.runs.archive import ArmScores, Candidate, Round
from sapwood.runs.lessons import EditGain
from sapwood.runtime.agent import Agent
from sapwood.runtime.context import RunContext

log = logging.getLogger(__name__)

FIRST_LOOK = 10  # tasks; each later look has twice as many
SPARSE_PATIENCE = 2  # rounds in which rewards may be too sparse
MIN_REWARDED_TASKS = 2
GAIN_DECIMALS = 9  # so that a rounding error cannot break a tie


class SearchDeclined(RunError):
    """Too few tasks tell candidates apart for a search to mean anything."""


class Population:
    """The versions of a harness at one training step. The root is the winner so far, which `agent` runs."""

    def __init__(
        self,
        agent: Agent,
        budget: Budget,
        step: int,
        proposer_model: ChatModel | None,
        save: Callable[[], None],
    ) -> None:
        self._agent = agent
        self._run = agent.run
        self._recipe = self._run.recipe
        self._settings = self._recipe.evolve
        self._budget = budget
        self._archive = budget.archive
        self._root = budget.archive.winner
        self._step = step
        self._proposer_model = proposer_model
        self._save = save
        self._ranking_tasks, self._proposer_datasets = _divide_tasks(self._run)

    def evolve(self, proposer: RecipeFunction, lessons: Callable[[], Sequence[EditGain]]) -> Round:
        """Run the ranked rounds, and return a round that takes the best versions to the gate."""
        try:
            self._score(self._root, self._agent, len(self._ranking_tasks))
            self._race_last_round()  # an interruption may have left children waiting
            while len(self._rounds) < self._settings.rounds and not self._has_perfect_version():
                self._decline_if_sparse(after_rounds=SPARSE_PATIENCE)
                self._draft_round(proposer, lessons())
                self._race_last_round()
        except OutOfRollouts:
            log.warning("evolve.rollouts covers %d of %d rounds.", len(self._rounds), self._settings.rounds)
        for past in self._rounds:
            for candidate in past.waiting:
                mark_untested(candidate)
        # No further round can bring rewards now, so one is enough to judge by.
        self._decline_if_sparse(after_rounds=1)
        return self._final_round()

    def _draft_round(self, proposer: RecipeFunction, lessons: Sequence[EditGain]) -> None:
        """Pick a parent, and add a round of its children to the archive."""
        # A round is of use only if at least one child can finish its race.
        self._require_rollouts(self._settings.tasks + len(self._ranking_tasks) * self._recipe.eval.samples)
        rng = random.Random(derive_seed(self._recipe.seed, "parent", len(self._archive.rounds)))
        with metered(Usage()) as meta_usage:
            strategy, meta_note = self._next_strategy(rng)
        parent = pick_parent(self._versions(), strategy, rng)

        spec = RoundSpec(
            parent, self._proposer_datasets, samples=1, lessons=lessons, reserve=self._budget.gate_reserve
        )
        drafter = RoundDrafter(self._agent_of(parent), self._archive, self._step, self._proposer_model, spec)
        findings = drafter.diagnose()
        proposals = drafter.propose(proposer, findings)
        new_round = drafter.admit_and_screen(proposals, findings, steps=0)

        usage = new_round.usage + meta_usage
        self._archive.rounds.append(replace(new_round, strategy=strategy, meta=meta_note, usage=usage))
        self._save()
        if meta_note:
            log.info("Meta level: %s", meta_note)

    def _race_last_round(self) -> None:
        """Race the last round's children against their parent, and keep the best of those that finish."""
        if not self._rounds:
            return
        last_round = self._rounds[-1]
        strategy = last_round.strategy
        if not last_round.waiting or not strategy:
            return
        finishers = []
        try:
            for candidate in last_round.waiting:
                if self._race(candidate, strategy.margin):
                    finishers.append(candidate)
                else:
                    candidate.verdict = "dropped"
        except OutOfRollouts:  # the children that did finish still count
            self._keep_best(finishers, strategy)
            raise
        self._keep_best(finishers, strategy)
        log_candidates(last_round.candidates)

    def _race(self, candidate: Candidate, margin: float) -> bool:
        """Score a child on more and more tasks, and return whether it beats the margin at every look."""
        agent = self._agent_of(candidate.id)
        child = self._results(candidate.id)
        parent = self._results(candidate.parent)
        total = len(self._ranking_tasks)
        for look in _looks(total):
            self._score(candidate.id, agent, look)
            pairs = _paired_means(child, parent, look)
            candidate.score = fmean(child_mean for child_mean, _ in pairs)
            candidate.parent_score = fmean(parent_mean for _, parent_mean in pairs)
            candidate.testing = child.usage
            candidate.measure = parent.measure

            # Dividing by the span lets one margin serve for success and for rewards on any scale.
            difference = fmean(child_mean - parent_mean for child_mean, parent_mean in pairs)
            gain = round(difference / parent.span, GAIN_DECIMALS)
            # The first of several looks is too short to hold a tie against the child.
            may_tie = look == FIRST_LOOK and look < total
            if gain < margin or (gain == margin and not may_tie):
                return False
        return True

    def _keep_best(self, finishers: Sequence[Candidate], strategy: Strategy) -> None:
        scores = {candidate.id: self._results(candidate.id).scores for candidate in finishers}
        kept = best_first(scores, strategy.caution)[: strategy.commits]
        for candidate in finishers:
            candidate.verdict = "kept" if candidate.id in kept else "dropped"
        self._save()

    def _score(self, version: int, agent: Agent, count: int) -> None:
        """Score a version on the first `count` ranking tasks, apart from those that it has played."""
        results = self._results(version)
        tasks = self._ranking_tasks[len(results.scores) : count]
        if not tasks:
            return
        rollouts = len(tasks) * self._recipe.eval.samples
        self._require_rollouts(rollouts)
        with metered(Usage()) as usage:
            scores = score_tasks(agent, tasks, "ranking", self._results(self._root).floor)
        results.add([list(attempts) for attempts in scores.by_task], rollouts, usage, scores.measure)
        self._save()

    def _next_strategy(self, rng: random.Random) -> meta.Revision:
        initial = self._settings.strategy
        assert initial
        rounds = self._rounds
        current = rounds[-1].strategy if rounds else None
        if not self._settings.meta or not current:
            return initial, None

        best_scores = [self._best_score(after_rounds=count) for count in range(len(rounds) + 1)]
        revision = None
        if self._proposer_model:
            ask = functools.partial(ask_model, self._proposer_model, self._run, rng)
            revision = meta.by_model(current, rounds, best_scores, ask)
        return revision or meta.by_rule(current, initial, best_scores)

    def _best_score(self, after_rounds: int) -> float:
        best = max(lower_bound(scores, caution=0) for scores in self._versions(after_rounds).values())
        return best / self._results(self._root).span

    def _final_round(self) -> Round:
        """Make children of the root from the best versions that rank above it."""
        versions = self._versions()
        # The recipe's own caution decides here, so that the meta level has no say in the winner.
        ranking = best_first(versions, self._settings.caution)
        above_root = ranking[: ranking.index(self._root)]
        measure = self._results(self._root).measure

        finalists = []
        first_id = len(self._archive.candidates) + 1
        for candidate_id, version in enumerate(above_root[:FINALISTS], first_id):
            score = describe_score(lower_bound(versions[version], caution=0), measure)
            finalist = Candidate(
                id=candidate_id,
                parent=self._root,
                reason=f"Candidate {version} with its ancestors. It has {score} on the ranking tasks.",
                changes=self._changes_from_root(version),
                verdict="waiting",
            )
            finalists.append(finalist)
        return Round(
            step=self._step,
            steps=0,
            parent=self._root,
            findings=[],
            success=None,
            rollouts=0,
            candidates=finalists,
        )

    def _has_perfect_version(self) -> bool:
        if self._results(self._root).measure == "reward":  # a reward has no known maximum
            return False
        return any(all(mean == 1 for mean in task_means(scores)) for scores in self._versions().values())

    def _decline_if_sparse(self, after_rounds: int) -> None:
        results = [self._results(version) for version in self._versions()]
        floor = min(result.floor for result in results)
        # A task counts as rewarded if a version scored above the floor there.
        rewarded_tasks = max(
            sum(mean not in (None, floor) for mean in task_means(result.scores)) for result in results
        )
        if len(self._rounds) >= after_rounds and rewarded_tasks < MIN_REWARDED_TASKS:
            raise SearchDeclined(
                f"Rewards are too sparse to compare harnesses: after {len(self._rounds)} rounds, "
                f"none has a score on more than {rewarded_tasks} of {len(self._ranking_tasks)} tasks. "
                "Give partial credit, add easier tasks or a worked example, or take a stronger model.",
                "tasks",
            )

    def _require_rollouts(self, rollouts: int) -> None:
        committed = self._archive.rollouts + self._budget.gate_reserve
        if committed + rollouts > self._budget.ranking_allowance(self._step):
            raise OutOfRollouts

    @property
    def _rounds(self) -> list[Round]:
        """The ranked rounds at this step. Only those have a strategy."""
        return [past for past in self._archive.rounds if past.step == self._step and past.strategy]

    def _results(self, version: int) -> ArmScores:
        return self._archive.ranking_scores(version, self._step)

    def _versions(self, after_rounds: int | None = None) -> VersionScores:
        """Return the scores of the root and of each child that was kept, so far or after so many rounds."""
        children = [candidate for past in self._rounds[:after_rounds] for candidate in past.candidates]
        kept = [candidate.id for candidate in children if candidate.verdict == "kept"]
        return {version: self._results(version).scores for version in (self._root, *kept)}

    def _agent_of(self, version: int) -> Agent:
        return self._agent.in_harness(self._recipe_of(version).harness)

    def _recipe_of(self, version: int) -> Recipe:
        if version == self._root:
            return self._recipe
        candidate = self._archive.candidates[version - 1]  # ids count from 1, in the archive's order
        return amended(self._recipe_of(candidate.parent), candidate.changes)

    def _changes_from_root(self, version: int) -> dict[str, Any]:
        root_values = self._recipe.flat()
        values = self._recipe_of(version).flat()
        return {key: value for key, value in values.items() if value != root_values.get(key)}


def _divide_tasks(run: RunContext) -> tuple[list[EnvTask], list[TaskDataset]]:
    """Choose the ranking tasks, and return them with the training tasks that are left for the proposer."""
    rng = random.Random(derive_seed(run.recipe.seed, "ranking"))
    tasks = [(dataset.env, task) for dataset in development_datasets(run) for task in dataset.tasks]
    shuffled = rng.sample(tasks, len(tasks))
    if any(task.split == "train" for _, task in tasks):  # the proposer keeps at least half of them
        shuffled = shuffled[len(tasks) // 2 :]
    ranking_tasks = shuffled[: run.recipe.evolve.ranking_tasks]

    # The proposer never sees a ranking task, or an example of one would pass for a gain.
    taken = {(env, task.id) for env, task in ranking_tasks}
    datasets = [
        replace(dataset, tasks=[task for task in dataset.tasks if (dataset.env, task.id) not in taken])
        for dataset in run.datasets("train")
    ]
    if len(ranking_tasks) < MIN_REWARDED_TASKS or not all(dataset.tasks for dataset in datasets):
        raise InputError("To rank harnesses takes training tasks, and 2 or more others. Add some.", "tasks")
    return ranking_tasks, datasets


def _looks(total: int) -> Iterator[int]:
    """Yield the numbers of tasks after which a child is compared with its parent."""
    look = FIRST_LOOK
    while look < total:
        yield look
        look *= 2
    yield total


def _paired_means(child: ArmScores, parent: ArmScores, count: int) -> list[tuple[float, float]]:
    """Pair the means at those of the first `count` tasks where both were scored. With none it is a tie."""
    means = zip(task_means(child.scores[:count]), task_means(parent.scores), strict=False)
    pairs = [(first, second) for first, second in means if first is not None and second is not None]
    return pairs or [(0.0, 0.0)]
