"""Updating the policy: for each update a gradient summed over micro-batches, then a guarded step."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sapwood.core.episode import Row
from sapwood.learn.batches import WeightedRow
from sapwood.learn.losses import IMITATION, Objective, Tokens, kl_k3
from sapwood.learn.optimiser import Optimiser
from sapwood.learn.passes import MicroBatch, backpropagate, micro_batches, read
from sapwood.model.policy import Policy
from sapwood.recipes.settings import LearnerSettings

Logprobs = Mapping[WeightedRow, Tensor]


@dataclass
class Measures:
    """What a step's updates saw: a value for each update, or for each sampled token that they computed."""

    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    micro_batches: int = 0
    computed_tokens: int = 0
    entropies: list[float] = field(default_factory=list)
    kls: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)  # between the sampler's and the learner's log-probs
    silenced: list[bool] = field(default_factory=list)  # of the tokens with an advantage: by clipping

    @property
    def skipped(self) -> int:
        return sum(not math.isfinite(norm) for norm in self.grad_norms)


@dataclass
class _Lesson:
    """What holds through all the updates on one batch."""

    objective: Objective
    behaviour: Logprobs  # empty for a single update, as the weights that sampled are still the present ones
    reference: Logprobs
    measures: Measures = field(default_factory=Measures)


class Learner:
    def __init__(self, policy: Policy, settings: LearnerSettings, temperature: float = 1.0) -> None:
        self.policy = policy
        policy.clear_gradients()
        policy.checkpoint_layers(settings.gradient_checkpointing)
        self.optimiser = Optimiser(policy.trained, settings)
        self._budget = settings.micro_batch_tokens
        self._temperature = temperature

    def learn(
        self, updates: Iterable[Sequence[WeightedRow]], lr: float, objective: Objective = IMITATION
    ) -> Measures:
        """One optimiser step for each set of rows. A set may come more than once."""
        needed = [rows for update in updates if (rows := _needed(update, objective))]
        lesson = self._prepare(needed, objective)
        for rows in needed:
            self._backward(rows, lesson)
            lesson.measures.grad_norms.append(norm := self.optimiser.step(lr))
            self.policy.version += math.isfinite(norm)
        self.policy.clear_gradients()
        return lesson.measures

    def backward(self, rows: Sequence[WeightedRow], objective: Objective = IMITATION) -> Measures:
        """Leave the gradient of the rows' loss on the weights."""
        lesson = self._prepare([needed := _needed(rows, objective)], objective)
        self._backward(needed, lesson)
        return lesson.measures

    def _prepare(self, updates: Sequence[Sequence[WeightedRow]], objective: Objective) -> _Lesson:
        lesson = _Lesson(objective, {}, {})
        if len(updates) > 1 or objective.needs_reference:
            batches = self._pack(list(dict.fromkeys(row for rows in updates for row in rows)))
            if len(updates) > 1:
                lesson.behaviour = read(batches, self._logprobs)
            if objective.needs_reference:
                with self.policy.at_start():
                    lesson.reference = read(batches, self._logprobs)
        return lesson

    def _backward(self, rows: Sequence[WeightedRow], lesson: _Lesson) -> None:
        def forward(rows: Sequence[Row]) -> Tensor:
            logprobs, entropy = self.policy.network.logprobs(rows, self._temperature)
            if torch.is_grad_enabled():
                lesson.measures.entropies += entropy.tolist()
            return logprobs

        self.policy.clear_gradients()
        if not (batches := self._pack(rows)):
            return
        separable, measures = lesson.objective.tokenwise, lesson.measures
        loss = functools.partial(self._loss, lesson)
        measures.losses.append(backpropagate(batches, forward, loss, separable=separable))
        measures.micro_batches += len(batches)
        measures.computed_tokens += sum(batch.tokens for batch in batches)

    def _loss(self, lesson: _Lesson, rows: Sequence[WeightedRow], logprobs: Tensor) -> Tensor:
        tensor, objective, measures = self.policy.network.tensor, lesson.objective, lesson.measures
        owners = [entry for entry in rows for _ in entry.row.sampled]
        tokens = Tokens(
            learner_logprobs=logprobs.clone(),  # its own node, whose gradient is the objective's alone
            behaviour_logprobs=_joined(lesson.behaviour, rows) if lesson.behaviour else logprobs.detach(),
            advantages=tensor([float(advantage) for entry in rows for advantage in entry.advantages]),
            episodes=tensor([entry.episode for entry in owners]),
            groups=tensor([entry.group for entry in owners]),
        )
        tokens.learner_logprobs.register_hook(
            lambda slope: measures.silenced.extend((slope[tokens.advantages != 0] == 0).tolist())
        )
        drawn = tensor([logprob for entry in rows for logprob in entry.row.sampler_logprobs])
        measures.gaps += (
            (tokens.behaviour_logprobs - drawn)[tensor([e.sampled for e in owners])].abs().tolist()
        )
        if not objective.needs_reference:
            losses = objective.loss(tokens)
        else:
            kl = kl_k3(logprobs, reference := _joined(lesson.reference, rows))
            measures.kls += kl.tolist()
            given = {"reference": reference} if objective.takes_reference else {}
            losses = objective.loss(tokens, **given) + objective.kl * kl
        return (losses * tensor([entry.weight for entry in owners])).sum()

    def _logprobs(self, rows: Sequence[Row]) -> Tensor:
        return self.policy.network.logprobs(rows, self._temperature)[0]

    def _pack(self, rows: Sequence[WeightedRow]) -> list[MicroBatch[WeightedRow]]:
        return micro_batches(rows, self.policy.network, self._budget)


def _needed(rows: Sequence[WeightedRow], objective: Objective) -> list[WeightedRow]:
    """A row without advantage adds nothing, and already counts in the other rows' weights."""
    if objective.kl:
        return list(rows)
    if objective.tokenwise:
        return [row for row in rows if any(row.advantages)]
    telling = {row.group for row in rows if any(row.advantages)}
    return [row for row in rows if row.group in telling]


def _joined(logprobs: Logprobs, rows: Sequence[WeightedRow]) -> Tensor:
    return torch.cat([logprobs[entry] for entry in rows])
