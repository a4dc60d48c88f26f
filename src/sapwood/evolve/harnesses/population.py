"""Rounds in which any version may be the parent, and children are ranked on development tasks."""

import functools
import itertools
import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from sapwood.algorithms.hook import Hook
from sapwood.chat.models import ChatModel
from sapwood.config.evolve import Strategy
from sapwood.config.loader import amended
from sapwood.config.settings import Recipe
from sapwood.core.digest import derive_seed
from sapwood.core.errors import InputError, RunError
from sapwood.core.usage import Usage, metered
from sapwood.evolve.budget import FINALISTS, Budget, leave_untested
from sapwood.evolve.candidates.drafter import RoundDrafter, RoundSpec
from sapwood.evolve.candidates.probe import OutOfRollouts, development_decks
from sapwood.evolve.candidates.proposer_model import ask
from sapwood.evolve.describe import describe_candidate, describe_score
from sapwood.evolve.experiments.arms import score_tasks
from sapwood.evolve.harnesses import meta
from sapwood.evolve.harnesses.selection import Versions, bound, means, pick_parent, ranked
from sapwood.runs.archive import ArmScores, Candidate, Round
from sapwood.runs.lessons import EditGain
from sapwood.runtime.agent import Agent

log = logging.getLogger(__name__)

FIRST_LOOK = 10  # tasks; each later look has twice as many
PATIENCE = 2  # rounds in which rewards may be too sparse
FEWEST_REWARDED = 2  # ranking tasks


class Declined(RunError):
    """Rewards are too sparse to compare candidates."""


class Population:
    """Its first version is the winner so far, in which `agent` plays."""

    def __init__(
        self, agent: Agent, budget: Budget, step: int, model: ChatModel | None, save: Callable[[], None]
    ) -> None:
        self._agent, self._budget, self._step, self._model, self._save = agent, budget, step, model, save
        self._archive, self._recipe = budget.archive, agent.run.recipe
        self._settings, self._root = self._recipe.evolve, budget.archive.winner
        run = agent.run
        rng = random.Random(derive_seed(self._recipe.seed, "ranking"))
        dealt = [(dataset.env, task) for dataset in development_decks(run) for task in dataset.tasks]
        spared = len(dealt) // 2 * any(task.split == "train" for _, task in dealt)
        self._ranking = rng.sample(dealt, len(dealt))[spared:][: self._settings.ranking_tasks]
        # The evolver never sees a ranking task, or an example of one would pass for a gain.
        taken = {(env, task.id) for env, task in self._ranking}
        self._datasets = [
            replace(dataset, tasks=[task for task in dataset.tasks if (dataset.env, task.id) not in taken])
            for dataset in run.datasets("train")
        ]
        if len(self._ranking) < FEWEST_REWARDED or not all(dataset.tasks for dataset in self._datasets):
            raise InputError(
                "To rank harnesses takes training tasks, and 2 or more others. Add some.", "tasks"
            )

    def evolve(self, proposer: Hook, lessons: Callable[[], Sequence[EditGain]]) -> Round:
        """Returns the round that takes the best versions to the gate."""
        try:
            self._score(self._root, self._agent, len(self._ranking))
            self._commit()
            while len(self._rounds) < self._settings.rounds and not self._is_unbeatable():
                self._decline_if_sparse(PATIENCE)
                self._draft(proposer, lessons())
                self._commit()
        except OutOfRollouts:
            log.warning(
                "evolve.rollouts reaches to %d of %d rounds.", len(self._rounds), self._settings.rounds
            )
        for candidate in (candidate for one in self._rounds for candidate in one.waiting):
            leave_untested(candidate)
        self._decline_if_sparse(1)
        return self._final()

    def _draft(self, proposer: Hook, lessons: Sequence[EditGain]) -> None:
        self._afford(self._settings.tasks + len(self._ranking) * self._recipe.eval.samples)
        rng = random.Random(derive_seed(self._recipe.seed, "parent", len(self._archive.rounds)))
        with metered(Usage()) as usage:
            strategy, news = self._next_strategy(rng)
        parent = pick_parent(self._versions(), strategy, rng)
        brief = RoundSpec(parent, self._datasets, 1, lessons, self._budget.for_the_final)
        draft = RoundDrafter(self._agent_of(parent), self._archive, self._step, self._model, brief)
        drafted = draft.round(proposer, 0, None)
        self._archive.rounds.append(
            replace(drafted, strategy=strategy, meta=news, usage=drafted.usage + usage)
        )
        self._save()
        if news:
            log.info("Meta level: %s", news)

    def _commit(self) -> None:
        """Race the last round's children against their parent, and keep the best of those that finish."""
        if not self._rounds:
            return
        last = self._rounds[-1]
        waiting, strategy = last.waiting, last.strategy
        if not (waiting and strategy):
            return
        finished = dict[int, Candidate]()
        try:
            for candidate in waiting:
                if self._race(candidate, strategy.margin):
                    finished[candidate.id] = candidate
                else:
                    candidate.verdict = "dropped"
        except OutOfRollouts:
            self._keep(finished, strategy)
            raise
        self._keep(finished, strategy)
        for candidate in last.candidates:
            log.info("%s", describe_candidate(candidate))

    def _keep(self, finished: dict[int, Candidate], strategy: Strategy) -> None:
        scores = {one: self._archive.ranking_scores(one, self._step).scores for one in finished}
        for place, one in enumerate(ranked(scores, strategy.caution)):
            finished[one].verdict = "kept" if place < strategy.commits else "dropped"
        self._save()

    def _race(self, candidate: Candidate, margin: float) -> bool:
        """Whether it beats the margin at every look. The first is too short to hold a tie against it."""
        agent, total = self._agent_of(candidate.id), len(self._ranking)
        ours, theirs = (
            self._archive.ranking_scores(one, self._step) for one in (candidate.id, candidate.parent)
        )
        doublings = (FIRST_LOOK << count for count in itertools.count())
        for look in (*itertools.takewhile(lambda tasks: tasks < total, doublings), total):
            self._score(candidate.id, agent, look)
            pairs = zip(means(ours.scores[:look]), means(theirs.scores), strict=False)
            both = [(a, b) for a, b in pairs if a is not None and b is not None] or [(0.0, 0.0)]
            candidate.score, candidate.parent_score = map(fmean, zip(*both, strict=True))
            candidate.testing, candidate.measure = ours.usage, theirs.measure
            gain = round(fmean(a - b for a, b in both) / theirs.span, 9)
            may_tie = look == FIRST_LOOK < total
            if gain < margin or (gain == margin and not may_tie):
                return False
        return True

    def _score(self, version: int, agent: Agent, count: int) -> None:
        sheet = self._archive.ranking_scores(version, self._step)
        if tasks := self._ranking[len(sheet.scores) : count]:
            self._afford(rollouts := len(tasks) * self._recipe.eval.samples)
            with metered(Usage()) as usage:
                tries = score_tasks(agent, tasks, "ranking", self._first.floor)
            sheet.add([[*one] for one in tries.by_task], rollouts, usage, tries.measure)
            self._save()

    def _next_strategy(self, rng: random.Random) -> tuple[Strategy, str | None]:
        start, rounds = self._settings.strategy, self._rounds
        assert start
        if not (self._settings.meta and rounds and (strategy := rounds[-1].strategy)):
            return start, None
        bests = [
            max(bound(scores, 0) for scores in self._versions(count).values()) / self._first.span
            for count in range(len(rounds) + 1)
        ]
        asking = functools.partial(ask, self._model, self._agent.run, rng)
        written = meta.by_model(strategy, rounds, bests, asking) if self._model else None
        return written or meta.by_rule(strategy, start, bests)

    def _final(self) -> Round:
        """The recipe's own caution decides here, so that the meta level has no say in the winner."""
        versions = self._versions()
        numbers = itertools.count(len(self._archive.candidates) + 1)
        best = itertools.takewhile(lambda one: one != self._root, ranked(versions, self._settings.caution))
        finalists = [
            Candidate(
                id=next(numbers),
                parent=self._root,
                reason=f"Candidate {one} with its forebears. "
                f"It has {describe_score(bound(versions[one], 0), self._first.measure)} "
                "on the ranking tasks.",
                changes=self._changes(one),
                verdict="waiting",
            )
            for one in itertools.islice(best, FINALISTS)
        ]
        return Round(self._step, 0, self._root, [], None, 0, finalists)

    def _is_unbeatable(self) -> bool:
        if self._first.measure == "reward":  # which has no known top
            return False
        return any(all(mean == 1 for mean in means(scores)) for scores in self._versions().values())

    def _decline_if_sparse(self, patience: int) -> None:
        sheets = [self._archive.ranking_scores(one, self._step) for one in self._versions()]
        unrewarded = (None, min(sheet.floor for sheet in sheets))
        rewarded = max(sum(mean not in unrewarded for mean in means(sheet.scores)) for sheet in sheets)
        if len(self._rounds) >= patience and rewarded < FEWEST_REWARDED:
            raise Declined(
                f"Rewards are too sparse to compare harnesses: after {len(self._rounds)} rounds, "
                f"none has a score on more than {rewarded} of {len(self._ranking)} tasks. "
                "Give partial credit, add easier tasks or a worked example, or take a stronger model.",
                "tasks",
            )

    def _afford(self, rollouts: int) -> None:
        if self._archive.rollouts + rollouts + self._budget.for_the_final > self._budget.up_to(self._step):
            raise OutOfRollouts

    @property
    def _first(self) -> ArmScores:
        return self._archive.ranking_scores(self._root, self._step)

    @property
    def _rounds(self) -> list[Round]:
        return [one for one in self._archive.rounds if one.step == self._step and one.strategy]

    def _versions(self, rounds: int | None = None) -> Versions:
        kept = [c.id for one in self._rounds[:rounds] for c in one.candidates if c.verdict == "kept"]
        return {one: self._archive.ranking_scores(one, self._step).scores for one in (self._root, *kept)}

    def _agent_of(self, version: int) -> Agent:
        return self._agent.in_harness(self._recipe_of(version).harness)

    def _recipe_of(self, version: int) -> Recipe:
        if version == self._root:
            return self._recipe
        candidate = self._archive.candidates[version - 1]
        return amended(self._recipe_of(candidate.parent), candidate.changes)

    def _changes(self, version: int) -> dict[str, Any]:
        """From the first version."""
        first, own = self._recipe.flat(), self._recipe_of(version).flat()
        return {key: value for key, value in own.items() if value != first.get(key)}
