"""The first half of a round: diagnose, propose, and screen."""

import contextlib
import itertools
import logging
import random
from collections.abc import Iterator, Sequence

from sapwood.chat.models import ChatModel
from sapwood.core.background import together
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Episode
from sapwood.core.errors import InputError
from sapwood.core.finding import Finding
from sapwood.core.message import Message
from sapwood.core.task import Task
from sapwood.envs.live import Outage
from sapwood.envs.scripted import reference_of
from sapwood.evolve.admission import Admission, objection, screening_of
from sapwood.evolve.probing import OutOfRollouts, Probe
from sapwood.evolve.proposals import Evidence, Layers, Proposal, Unreadable, success_of
from sapwood.recipes.layers import VariantLayer
from sapwood.runs.archive import Archive, Candidate, Round
from sapwood.runs.secrets import without_secrets
from sapwood.train.agent import Agent
from sapwood.train.pieces import Piece

log = logging.getLogger(__name__)

SCREENED_TASKS = 8
MAX_REPEATS = 4  # times `evolve.proposals`, so that a proposer that only repeats itself ends
MAX_REASON = 500  # characters
MAX_REPLY_TOKENS, TEMPERATURE = 160, 0.7  # of `evolve.model`


class Draft:
    """Raises `OutOfRollouts` if the budget does not reach to a survey."""

    def __init__(self, agent: Agent, archive: Archive, step: int, model: ChatModel | None) -> None:
        self._venue, self._archive, self._step, self._model = agent.venue, archive, step, model
        self._recipe = recipe = agent.venue.recipe
        self._rng = random.Random(seed := derive_seed(recipe.seed, "round", len(archive.rounds)))
        self._probe = Probe(agent, seed, recipe.evolve.rollouts - archive.rollouts)
        surveyed = self._probe.survey()
        by_arena = [(arena, [e for e in surveyed if e.env == arena.label]) for arena in self._venue.arenas]
        self._arena, self._episodes = min(by_arena, key=lambda pair: success_of(pair[1]))
        self._tasks = list({episode.task.id: episode.task for episode in self._episodes}.values())
        self._admission = Admission(self._venue, self._arena.label, step, archive.own_layers)
        self._tried = [
            candidate for one in archive.rounds if one.step == step for candidate in one.candidates
        ]

    def round(self, proposer: Piece, steps: int, findings: Sequence[Finding] | None) -> Round:
        """Without `findings` of a run, those of the survey serve."""
        findings = self._probe.findings(self._episodes) if findings is None else findings
        names, success = [finding.id for finding in findings], success_of(self._episodes)
        log.info(
            "After step %d it solves %.0f%% of development tasks. %s",
            self._step,
            100 * success,
            ", ".join(names),
        )
        drafted = Round(self._step, steps, self._archive.winner, names, success, 0, [])
        settings, numbers = self._recipe.evolve, itertools.count(len(self._archive.candidates) + 1)
        with contextlib.suppress(OutOfRollouts):
            for proposal in itertools.islice(
                self._proposals(proposer, findings), MAX_REPEATS * settings.proposals
            ):
                if candidate := self._candidate(proposal, numbers, drafted):
                    drafted.candidates.append(candidate)
                if (
                    len(drafted.waiting) == settings.candidates
                    or len(drafted.candidates) == settings.proposals
                ):
                    break
        drafted.rollouts = self._probe.rollouts
        return drafted

    def _proposals(self, proposer: Piece, findings: Sequence[Finding]) -> Iterator[Proposal | Unreadable]:
        env = self._arena.tasks.env
        evidence = Evidence(
            *(without_secrets(self._recipe), self._step, findings, self._episodes),
            *(env.instructions, env.tools, max(map(self._moves, self._tasks)), self._tried),
            *(self._try_out, self._ask, self._rng),
        )
        with proposer.blamed(OutOfRollouts):
            for proposal in proposer(evidence, {}):
                if not isinstance(proposal, Proposal | Unreadable):
                    raise proposer.fault(f"gave {proposal!r:.60}. Return or yield Proposal objects")
                yield proposal

    def _candidate(
        self, proposal: Proposal | Unreadable, numbers: Iterator[int], drafted: Round
    ) -> Candidate | None:
        """None if it has been tried."""
        reason = _shortened(proposal.text if isinstance(proposal, Unreadable) else proposal.reason)
        try:
            if isinstance(proposal, Unreadable):
                raise InputError(proposal.problem)
            changes = self._admission.changes(proposal)
        except InputError as error:
            return Candidate(next(numbers), drafted.parent, reason, {}, "invalid", _shortened(error))
        earlier = [one for one in (*self._tried, *drafted.candidates) if one.verdict != "untested"]
        if any((one.parent, one.changes) == (drafted.parent, changes) for one in earlier):
            return None
        candidate = Candidate(next(numbers), drafted.parent, reason, changes, "waiting")
        # A variant is other tasks, which its proposer has measured.
        if proposal.layers and not any(
            isinstance(one, VariantLayer) for one in self._admission.layers(proposal.layers)
        ):
            candidate.screening = screening_of(self._try_out(proposal.layers, proposal.tasks))
            if problem := objection(candidate.screening, self._recipe):
                candidate.verdict, candidate.problem = "screened_out", problem
        return candidate

    def _try_out(self, layers: Layers, tasks: Sequence[Task]) -> list[Episode]:
        shown = [task for task in self._tasks if task in tasks] or self._tasks
        own = [one for one in self._recipe.layers[: self._archive.own_layers] if not one.train_only]
        return self._probe.play(
            self._arena.label, [*own, *self._admission.layers(layers)], shown[:SCREENED_TASKS]
        )

    def _ask(self, conversations: Sequence[Sequence[Message]]) -> list[str]:
        if not (model := self._model):
            raise InputError("The proposer asks a language model. Set evolve.model.")
        replies = [
            model.reply(one, MAX_REPLY_TOKENS, TEMPERATURE, self._rng.getrandbits(31))
            for one in conversations
        ]
        return self._venue.wait(together(replies))

    def _moves(self, task: Task) -> int:
        try:
            return len(reference_of(task, self._arena.tasks.env))
        except Outage:
            return 0


def _shortened(text: object) -> str:
    return str(text)[:MAX_REASON].encode(errors="replace").decode()
