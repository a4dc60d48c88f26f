"""The first half of a round: diagnose, propose, and screen."""

import contextlib
import functools
import itertools
import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sapwood.algorithms.hook import Hook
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
from sapwood.evolve.candidates.admission import Admission, objection, screening_of
from sapwood.evolve.candidates.probe import TRIES, OutOfRollouts, Probe, development_decks
from sapwood.evolve.candidates.proposals import Evidence, Layers, Proposal, UnreadableReply, as_shown
from sapwood.evolve.candidates.proposer_model import ask
from sapwood.evolve.describe import as_reason, describe_score
from sapwood.evolve.experiments.outcomes import mean_outcome, measure_of
from sapwood.rollout.task_order import TaskDataset
from sapwood.runs.archive import Archive, Candidate, Round
from sapwood.runs.lessons import EditGain
from sapwood.runtime.agent import Agent

log = logging.getLogger(__name__)

SCREENED_TASKS = 8
MAX_REPEATS = 4  # times `evolve.proposals`, so that a proposer that only repeats itself ends


@dataclass(frozen=True)
class RoundSpec:
    parent: int
    datasets: Sequence[TaskDataset]  # to diagnose on
    tries: int  # at each task
    lessons: Sequence[EditGain] = ()
    reserve: int = 0  # rollouts that it must leave


class RoundDrafter:
    """Raises `OutOfRollouts` if the budget does not reach to a survey."""

    def __init__(
        self,
        agent: Agent,
        archive: Archive,
        step: int,
        model: ChatModel | None,
        brief: RoundSpec | None = None,
    ) -> None:
        self._run, self._archive, self._step, self._model = agent.run, archive, step, model
        self._recipe = recipe = agent.run.recipe
        self._rng = random.Random(seed := derive_seed(recipe.seed, "round", len(archive.rounds)))
        self._brief = brief = brief or RoundSpec(archive.winner, development_decks(self._run), TRIES)
        self._probe = Probe(agent, seed, recipe.evolve.rollouts - archive.rollouts - brief.reserve)
        with metered(Usage()) as self._usage:
            surveyed = self._probe.survey(
                brief.datasets, brief.tries, is_edited=brief.parent != archive.winner
            )
            self._solved = [] if recipe.evolve.trains_at_the_gate else self._probe.worked(surveyed)
        by_arena = [
            (loaded_env, [e for e in surveyed if e.env == loaded_env.label]) for loaded_env in self._run.envs
        ]
        self._arena, self._episodes = min(by_arena, key=lambda pair: mean_outcome(pair[1]))
        self._tasks = list({episode.task.id: episode.task for episode in self._episodes}.values())
        self._admission = Admission(self._run, self._arena.label, step, archive.own_layers)
        self._tried = [
            candidate for one in archive.rounds if one.step == step for candidate in one.candidates
        ]

    @property
    def rollouts(self) -> int:
        return self._probe.rollouts

    def round(self, proposer: Hook, steps: int, findings: Sequence[Finding] | None) -> Round:
        """Without `findings` of a run, those of the survey serve."""
        findings = self._probe.findings(self._episodes) if findings is None else findings
        names = [finding.id for finding in findings]
        success, measure = mean_outcome(self._episodes), measure_of(self._episodes)
        log.info(
            "After step %d it has %s on development tasks. %s",
            self._step,
            describe_score(success, measure),
            ", ".join(names),
        )
        drafted = Round(
            step=self._step,
            steps=steps,
            parent=self._brief.parent,
            findings=names,
            success=success,
            rollouts=0,
            candidates=[],
            usage=self._usage,
            solved=self._solved,
            measure=measure,
        )
        settings = self._recipe.evolve
        numbers = itertools.count(len(self._archive.candidates) + 1)
        proposals = self._proposals(proposer, findings)
        with contextlib.suppress(OutOfRollouts), metered(drafted.usage):
            for _ in range(MAX_REPEATS * settings.proposals):
                with metered(Usage()) as usage:
                    if not (proposal := next(proposals, None)):
                        break
                    if candidate := self._candidate(proposal, numbers, drafted):
                        candidate.edit, candidate.drafting = as_reason(proposal.edit), usage
                        drafted.candidates.append(candidate)
                if (
                    len(drafted.waiting) == settings.candidates
                    or len(drafted.candidates) == settings.proposals
                ):
                    break
        drafted.rollouts = self.rollouts
        return drafted

    def evidence(self, findings: Sequence[Finding] = ()) -> Evidence:
        env, earlier = self._arena.tasks.env, (w for one in self._archive.rounds for w in one.solved)
        return Evidence(
            recipe=as_shown(self._recipe),
            step=self._step,
            findings=findings,
            episodes=self._episodes,
            instructions=env.instructions,
            tools=env.tools,
            moves=max(map(self._moves, self._tasks)),
            tried=self._tried,
            try_out=self._try_out,
            ask=functools.partial(ask, self._model, self._run, self._rng),
            rng=self._rng,
            solved=list(dict.fromkeys([*earlier, *self._solved])),
            lessons=self._brief.lessons,
            lists_actions=type(env).allowed_actions is not Env.allowed_actions,
        )

    def _proposals(self, proposer: Hook, findings: Sequence[Finding]) -> Iterator[Proposal | UnreadableReply]:
        with proposer.attribute_errors(OutOfRollouts):
            for proposal in proposer(self.evidence(findings), {}):
                if not isinstance(proposal, Proposal | UnreadableReply):
                    raise proposer.fault(f"gave {proposal!r:.60}. Return or yield Proposal objects")
                yield proposal

    def _candidate(
        self, proposal: Proposal | UnreadableReply, numbers: Iterator[int], drafted: Round
    ) -> Candidate | None:
        """None if it has been tried."""
        reason = as_reason(proposal.text if isinstance(proposal, UnreadableReply) else proposal.reason)
        try:
            if isinstance(proposal, UnreadableReply):
                raise InputError(proposal.problem)
            changes = self._admission.changes(proposal)
        except InputError as error:
            return Candidate(next(numbers), drafted.parent, reason, {}, "invalid", as_reason(error))
        earlier = [one for one in (*self._tried, *drafted.candidates) if one.verdict != "untested"]
        if any((one.parent, one.changes) == (drafted.parent, changes) for one in earlier):
            return None
        candidate = Candidate(next(numbers), drafted.parent, reason, changes, "waiting")
        # A variant is other tasks, which its proposer has measured.
        if proposal.layers and not any(
            isinstance(one, VariantLayer) for one in self._admission.layers(proposal.layers)
        ):
            candidate.screening = screening_of(self._try_out(proposal.layers, proposal.tasks))
            if problem := objection(candidate.screening, self._recipe, drafted.measure):
                candidate.verdict, candidate.problem = "screened_out", problem
        return candidate

    def _try_out(self, layers: Layers, tasks: Sequence[Task]) -> list[Episode]:
        shown = [task for task in self._tasks if task in tasks] or self._tasks
        own = [one for one in self._recipe.layers[: self._archive.own_layers] if not one.train_only]
        return self._probe.play(
            self._arena.label, [*own, *self._admission.layers(layers)], shown[:SCREENED_TASKS]
        )

    def _moves(self, task: Task) -> int:
        try:
            return len(reference_of(task, self._arena.tasks.env))
        except Outage:
            return 0
