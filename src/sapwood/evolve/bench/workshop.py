"""The interface of a user's evolver, which has a loop of its own."""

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
from sapwood.evolve.budget import OutOfRollouts
from sapwood.evolve.candidates.admission import Admission
from sapwood.evolve.candidates.proposals import Proposal, visible_recipe
from sapwood.evolve.candidates.proposer_model import ask_model
from sapwood.evolve.experiments.eval_set import score_tasks
from sapwood.rollout.task_order import TaskDataset, evaluation_requests
from sapwood.runs.archive import ROOT, Archive, Candidate, Round
from sapwood.runtime.agent import Agent
from sapwood.stats.gate import floor_of

HarnessKeys = Mapping[str, Any]  # keys of `[harness]`, which override the recipe's


class Workshop:
    """What a user's evolver plays and scores harnesses with, within a budget of rollouts.

    It counts every episode, and ends the evolver when the budget is spent. It has no hidden task. A harness
    that a proposal could not make raises `InputError`.
    """

    def __init__(
        self, agent: Agent, archive: Archive, model: ChatModel | None, save: Callable[[], None]
    ) -> None:
        self._agent = agent
        self._run = agent.run
        self._archive = archive
        self._model = model
        self._save = save
        self._rng = random.Random(derive_seed(self._run.recipe.seed, "workshop"))
        (loaded_env,) = self._run.envs
        self._visible_tasks = [*loaded_env.tasks.split("dev"), *loaded_env.tasks.split("validation")]

        # An evolver's state is its own, so one that was cut short starts again with an empty archive.
        self._round = Round(
            step=0, steps=0, parent=ROOT, findings=[], success=None, rollouts=0, candidates=[]
        )
        archive.rounds[:] = [self._round]
        archive.sheets.clear()

        self.recipe = visible_recipe(self._run.recipe)
        self.instructions = loaded_env.tasks.env.instructions
        self.tasks: Sequence[Task] = loaded_env.tasks.split("train")
        self.visible = len(self._visible_tasks)

    @property
    def rollouts_left(self) -> int:
        """How many more episodes the evolver may play."""
        return self.recipe.evolve.rollouts - self._archive.rollouts

    def play(self, harness: HarnessKeys, tasks: Sequence[Task]) -> list[Episode]:
        """Play an episode of each of these training tasks, in that harness."""
        own_tasks = {task.id: task for task in self.tasks}
        if any(own_tasks.get(task.id) != task for task in tasks):
            raise InputError("A workshop plays only its own tasks.")
        agent = self._agent_with(self._admitted_changes(harness), rollouts=len(tasks))
        requests = evaluation_requests([TaskDataset(tasks)], seed=self._rng.getrandbits(31))
        self._round.rollouts += len(requests)
        with metered(self._round.usage):
            return agent.play(requests, self.recipe.eval.sampling_temperature)

    def score(self, harness: HarnessKeys) -> list[float]:
        """Return a harness's success, or else its total reward, on each visible task, in a fixed order."""
        changes = self._admitted_changes(harness)
        rollouts = self.visible * self.recipe.eval.samples
        agent = self._agent_with(changes, rollouts)
        # An episode that this harness breaks gets the lowest score of any harness so far.
        floor = floor_of(results.floor for results in self._archive.sheets.values())
        with metered(Usage()) as usage:
            scores = score_tasks(agent, [("", task) for task in self._visible_tasks], "ranking", floor)
        means = scores.means_or_floor

        candidate = self._add_candidate(changes, "The evolver had it scored.")
        candidate.score = fmean(means)
        candidate.testing = usage
        candidate.measure = scores.measure
        results = self._archive.ranking_scores(candidate.id, step=0)
        results.add([[mean] for mean in means], rollouts, usage, scores.measure)
        self._save()
        return means

    def ask(self, conversations: Sequence[Sequence[Message]]) -> list[str]:
        """Return a reply of `evolve.model` to each conversation."""
        with metered(self._round.usage):
            return ask_model(self._model, self._run, self._rng, conversations)

    # The rest is not public.

    def adopt(self, harness: HarnessKeys | None) -> None:
        """Make the evolver's choice the winner, or without one the best harness that it had scored."""
        if harness is None:
            chosen = max(self._round.candidates, key=lambda candidate: candidate.score or 0, default=None)
        else:
            chosen = self._add_candidate(self._admitted_changes(harness), "The evolver chose it.")
        if chosen:
            chosen.adopted = True
        self._save()

    def _add_candidate(self, changes: dict[str, Any], reason: str) -> Candidate:
        candidates = self._round.candidates
        candidate = Candidate(
            id=len(candidates) + 1, parent=ROOT, reason=reason, changes=changes, verdict="kept"
        )
        candidates.append(candidate)
        return candidate

    def _admitted_changes(self, harness: HarnessKeys) -> dict[str, Any]:
        settings = {f"harness.{key}": value for key, value in harness.items()}
        # An evolver may play the recipe's own harness, which admission would refuse as no change.
        if amended(self._run.recipe, settings) == self._run.recipe:
            return {}
        admission = Admission(self._run, env_label="", step=0, user_layer_count=self._archive.own_layers)
        return admission.changes(Proposal("", settings=settings))

    def _agent_with(self, changes: dict[str, Any], rollouts: int) -> Agent:
        if rollouts > self.rollouts_left:
            raise OutOfRollouts
        return self._agent.in_harness(amended(self._run.recipe, changes).harness)
