"""What an evolver with a loop of its own works with."""

import random
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from sapwood.chat.models import ChatModel
from sapwood.config.loader import amended
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Episode
from sapwood.core.errors import InputError
from sapwood.core.message import Message
from sapwood.core.task import Task
from sapwood.core.usage import Usage, metered
from sapwood.evolve.candidates.admission import Admission
from sapwood.evolve.candidates.probe import OutOfRollouts
from sapwood.evolve.candidates.proposals import Proposal, as_shown
from sapwood.evolve.candidates.proposer_model import ask
from sapwood.evolve.experiments.arms import score_tasks
from sapwood.rollout.task_order import TaskDataset, evaluation_requests
from sapwood.runs.archive import ROOT, Archive, Candidate, Round
from sapwood.runtime.agent import Agent
from sapwood.stats.gate import floor_of

HarnessKeys = Mapping[str, Any]  # of `[harness]`, in the place of the recipe's


class Workshop:
    """It counts every episode, and ends the evolver when the budget is spent. It has no hidden task.

    A harness that a proposal could not make raises `InputError`.
    """

    def __init__(
        self, agent: Agent, archive: Archive, model: ChatModel | None, save: Callable[[], None]
    ) -> None:
        self._agent, self._archive, self._model, self._save = agent, archive, model, save
        (loaded_env,) = agent.run.envs
        self._visible = [*loaded_env.tasks.split("dev"), *loaded_env.tasks.split("validation")]
        self._rng = random.Random(derive_seed(agent.run.recipe.seed, "workshop"))
        self._round = Round(0, 0, ROOT, [], None, 0, [])
        archive.rounds[:] = [self._round]  # an evolver that was cut short starts again
        archive.sheets.clear()
        self.recipe = as_shown(agent.run.recipe)
        self.instructions = loaded_env.tasks.env.instructions
        self.tasks: Sequence[Task] = loaded_env.tasks.split("train")
        self.visible = len(self._visible)

    @property
    def rollouts_left(self) -> int:
        return self.recipe.evolve.rollouts - self._archive.rollouts

    def play(self, harness: HarnessKeys, tasks: Sequence[Task]) -> list[Episode]:
        """An episode of each of these training tasks."""
        known = {task.id: task for task in self.tasks}
        if any(known.get(task.id) != task for task in tasks):
            raise InputError("A workshop plays only its own tasks.")
        agent = self._agent_in(self._changes(harness), len(tasks))
        plan = evaluation_requests([TaskDataset(tasks)], seed=self._rng.getrandbits(31))
        self._round.rollouts += len(plan)
        with metered(self._round.usage):
            return agent.play(plan, self.recipe.eval.sampling_temperature)

    def score(self, harness: HarnessKeys) -> list[float]:
        """Its success, or without that its total reward, on each visible task, always in the same order."""
        changes = self._changes(harness)
        agent = self._agent_in(changes, rollouts := self.visible * self.recipe.eval.samples)
        floor = floor_of(sheet.floor for sheet in self._archive.sheets.values())
        with metered(Usage()) as usage:
            tries = score_tasks(agent, [("", task) for task in self._visible], "ranking", floor)
        scores = tries.means_or_floor
        candidate = self._record(changes, "The evolver had it scored.")
        candidate.score, candidate.testing, candidate.measure = fmean(scores), usage, tries.measure
        self._archive.ranking_scores(candidate.id, 0).add(
            [[score] for score in scores], rollouts, usage, tries.measure
        )
        self._save()
        return scores

    def ask(self, conversations: Sequence[Sequence[Message]]) -> list[str]:
        """A reply of `evolve.model` to each."""
        with metered(self._round.usage):
            return ask(self._model, self._agent.run, self._rng, conversations)

    # The rest is not public.

    def freeze(self, harness: HarnessKeys | None) -> None:
        """The evolver's choice, or else the best that it had scored."""
        if harness is None:
            chosen = max(self._round.candidates, key=lambda one: one.score or 0, default=None)
        else:
            chosen = self._record(self._changes(harness), "The evolver chose it.")
        if chosen:
            chosen.adopted = True
        self._save()

    def _record(self, changes: dict[str, Any], reason: str) -> Candidate:
        self._round.candidates.append(
            Candidate(len(self._round.candidates) + 1, ROOT, reason, changes, "kept")
        )
        return self._round.candidates[-1]

    def _changes(self, harness: HarnessKeys) -> dict[str, Any]:
        run = self._agent.run
        settings = {f"harness.{key}": value for key, value in harness.items()}
        if amended(run.recipe, settings) == run.recipe:
            return {}
        return Admission(run, "", 0, self._archive.own_layers).changes(Proposal("", settings=settings))

    def _agent_in(self, changes: dict[str, Any], rollouts: int) -> Agent:
        if rollouts > self.rollouts_left:
            raise OutOfRollouts
        return self._agent.in_harness(amended(self._agent.run.recipe, changes).harness)
