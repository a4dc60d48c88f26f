"""Drafting one round of a search: its findings, its proposals, and their admission and screening."""

import contextlib
import functools
import logging
import random
from collections.abc import Generator, Sequence
from dataclasses import dataclass

from sapwood.algorithms.recipe_function import RecipeFunction
from sapwood.chat.models import ChatModel
from sapwood.config.layers import VariantLayer
from sapwood.core.digest import derive_seed
from sapwood.core.env import Env
from sapwood.core.episode import Episode
from sapwood.core.errors import InputError
from sapwood.core.finding import Finding
from sapwood.core.task import Task
from sapwood.core.usage import Usage, metered
from sapwood.envs.live import Outage
from sapwood.envs.scripted import reference_of
from sapwood.evolve.budget import SAMPLES_PER_TASK, OutOfRollouts
from sapwood.evolve.candidates.admission import Admission
from sapwood.evolve.candidates.probe import AgentProbe, development_datasets
from sapwood.evolve.candidates.proposals import Evidence, Layers, Proposal, UnreadableReply, visible_recipe
from sapwood.evolve.candidates.proposer_model import ask_model
from sapwood.evolve.candidates.screening import screening_of, why_screened_out
from sapwood.evolve.describe import describe_score, for_archive
from sapwood.evolve.experiments.outcomes import mean_outcome, measure_of
from sapwood.rollout.task_order import TaskDataset
from sapwood.runs.archive import Archive, Candidate, Round
from sapwood.runs.lessons import EditGain
from sapwood.runtime.agent import Agent

log = logging.getLogger(__name__)

SCREENED_TASKS = 8
MAX_REPEATS = 4  # times `evolve.proposals`, so that a proposer that only repeats itself ends

Proposals = Generator[Proposal | UnreadableReply, None, None]


@dataclass(frozen=True)
class RoundSpec:
    """Whose children a round drafts, and what it plays for its evidence."""

    parent: int
    datasets: Sequence[TaskDataset]
    samples: int  # of each task
    lessons: Sequence[EditGain] = ()
    reserve: int = 0  # rollouts that the round must leave unspent


class RoundDrafter:
    """Drafts the candidates of one round, with `agent` as their parent.

    Making one plays the development tasks, and raises `OutOfRollouts` if the budget does not cover them.
    Without a `spec`, the parent is the archive's winner.
    """

    def __init__(
        self,
        agent: Agent,
        archive: Archive,
        step: int,
        proposer_model: ChatModel | None,
        spec: RoundSpec | None = None,
    ) -> None:
        self._run = agent.run
        self._recipe = self._run.recipe
        self._archive = archive
        self._step = step
        self._proposer_model = proposer_model
        self._spec = spec or RoundSpec(archive.winner, development_datasets(self._run), SAMPLES_PER_TASK)
        self._tried = [
            candidate for past in archive.rounds if past.step == step for candidate in past.candidates
        ]

        settings = self._recipe.evolve
        # The seed depends only on the archive, so a round that was interrupted is drafted with the same one.
        seed = derive_seed(self._recipe.seed, "round", len(archive.rounds))
        self._rng = random.Random(seed)
        self._probe = AgentProbe(agent, seed, settings.rollouts - archive.rollouts - self._spec.reserve)
        with metered(Usage()) as self._usage:
            is_edited = self._spec.parent != archive.winner
            episodes = self._probe.play_sample(self._spec.datasets, self._spec.samples, is_edited=is_edited)
            self._solved = [] if settings.trains_at_the_gate else self._probe.few_shot_examples(episodes)

        # In a mix, the round is about the environment in which the model does worst.
        by_label = {
            env.label: [episode for episode in episodes if episode.env == env.label] for env in self._run.envs
        }
        self._env = min(self._run.envs, key=lambda env: mean_outcome(by_label[env.label]))
        self._episodes = by_label[self._env.label]
        self._tasks = list({episode.task.id: episode.task for episode in self._episodes}.values())
        self._admission = Admission(self._run, self._env.label, step, archive.own_layers)

    @property
    def rollouts(self) -> int:
        """How many episodes the round has played so far."""
        return self._probe.rollouts

    def diagnose(self) -> list[Finding]:
        """Return the doctor's findings on the development episodes."""
        return self._probe.findings(self._episodes)

    def evidence(self, findings: Sequence[Finding] = ()) -> Evidence:
        """Gather what a proposer is shown."""
        env = self._env.tasks.env
        solved_earlier = [example for past in self._archive.rounds for example in past.solved]
        return Evidence(
            recipe=visible_recipe(self._recipe),
            step=self._step,
            findings=findings,
            episodes=self._episodes,
            instructions=env.instructions,
            tools=env.tools,
            moves=max(map(self._reference_length, self._tasks)),
            tried=self._tried,
            try_out=self._try_out,
            ask=functools.partial(ask_model, self._proposer_model, self._run, self._rng),
            rng=self._rng,
            solved=list(dict.fromkeys([*solved_earlier, *self._solved])),
            lessons=self._spec.lessons,
            lists_actions=type(env).allowed_actions is not Env.allowed_actions,
        )

    def propose(self, proposer: RecipeFunction, findings: Sequence[Finding]) -> Proposals:
        """Yield the proposer's proposals. It runs only as far as they are drawn, since each may be costly."""
        with proposer.attribute_errors(OutOfRollouts):
            for proposal in proposer(self.evidence(findings), {}):
                if not isinstance(proposal, Proposal | UnreadableReply):
                    raise proposer.fault(f"gave {proposal!r:.60}. Return or yield Proposal objects")
                yield proposal

    def admit_and_screen(self, proposals: Proposals, findings: Sequence[Finding], steps: int) -> Round:
        """Make a candidate of each proposal, until enough wait for the gate. There they train `steps`."""
        settings = self._recipe.evolve
        new_round = self._empty_round(findings, steps)
        # If the budget runs out here, the round keeps the candidates that it has.
        with contextlib.closing(proposals), contextlib.suppress(OutOfRollouts), metered(new_round.usage):
            for _ in range(MAX_REPEATS * settings.proposals):
                with metered(Usage()) as usage:
                    proposal = next(proposals, None)
                    if proposal is None:
                        break
                    candidate = self._admit(proposal, new_round)
                    if self._is_repeat(candidate, new_round):
                        continue
                    if candidate.verdict == "waiting" and isinstance(proposal, Proposal):
                        self._screen(candidate, proposal)
                # A repeat is no candidate, so what it cost counts only for the round.
                candidate.drafting = usage
                new_round.candidates.append(candidate)

                has_enough = len(new_round.waiting) == settings.candidates
                if has_enough or len(new_round.candidates) == settings.proposals:
                    break
        new_round.rollouts = self.rollouts
        return new_round

    def _empty_round(self, findings: Sequence[Finding], steps: int) -> Round:
        finding_ids = [finding.id for finding in findings]
        success = mean_outcome(self._episodes)
        measure = measure_of(self._episodes)
        log.info(
            "After step %d it has %s on development tasks. %s",
            self._step,
            describe_score(success, measure),
            ", ".join(finding_ids),
        )
        return Round(
            step=self._step,
            steps=steps,
            parent=self._spec.parent,
            findings=finding_ids,
            success=success,
            rollouts=0,
            candidates=[],
            usage=self._usage,
            solved=self._solved,
            measure=measure,
        )

    def _admit(self, proposal: Proposal | UnreadableReply, new_round: Round) -> Candidate:
        """Make the round's next candidate, which is either waiting or invalid."""
        reason = proposal.text if isinstance(proposal, UnreadableReply) else proposal.reason
        candidate = Candidate(
            id=len(self._archive.candidates) + len(new_round.candidates) + 1,
            parent=new_round.parent,
            reason=for_archive(reason),
            changes={},
            verdict="invalid",
            edit=for_archive(proposal.edit),
        )
        if isinstance(proposal, UnreadableReply):
            candidate.problem = for_archive(proposal.problem)
            return candidate
        try:
            candidate.changes = self._admission.changes(proposal)
        except InputError as error:
            candidate.problem = for_archive(error)
        else:
            candidate.verdict = "waiting"
        return candidate

    def _is_repeat(self, candidate: Candidate, new_round: Round) -> bool:
        """Return whether the same valid change has been tried on the same parent, from these weights."""
        if candidate.verdict == "invalid":
            return False
        return any(
            (other.parent, other.changes) == (candidate.parent, candidate.changes)
            for other in (*self._tried, *new_round.candidates)
            if other.verdict != "untested"  # it may come again once there is a larger budget
        )

    def _screen(self, candidate: Candidate, proposal: Proposal) -> None:
        if not proposal.layers:
            return
        # A variant brings other tasks, which its proposer has measured already.
        if any(isinstance(layer, VariantLayer) for layer in self._admission.layers(proposal.layers)):
            return
        candidate.screening = screening_of(self._try_out(proposal.layers, proposal.tasks))
        measure = measure_of(self._episodes)
        candidate.problem = why_screened_out(candidate.screening, self._recipe.evolve.band, measure)
        if candidate.problem:
            candidate.verdict = "screened_out"

    def _try_out(self, layers: Layers, tasks: Sequence[Task]) -> list[Episode]:
        # Only the round's own tasks are played, whichever a proposer names.
        chosen_tasks = [task for task in self._tasks if task in tasks] or self._tasks
        user_layers = self._recipe.layers[: self._archive.own_layers]
        # The user's layers that evaluation has too are part of the task, so proposed ones go on top.
        permanent_layers = [layer for layer in user_layers if not layer.train_only]
        all_layers = [*permanent_layers, *self._admission.layers(layers)]
        return self._probe.play_with_layers(self._env.label, all_layers, chosen_tasks[:SCREENED_TASKS])

    def _reference_length(self, task: Task) -> int:
        try:
            return len(reference_of(task, self._env.tasks.env))
        except Outage:
            return 0
