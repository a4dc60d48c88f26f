"""Updating the policy: for each update a gradient summed over micro-batches, then a guarded step."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sapwood.config.settings import LearnerSettings
from sapwood.core.episode import Row
from sapwood.learn.batches import WeightedRow
from sapwood.learn.losses import IMITATION, Objective, Tokens, importance_weights, kl_k3
from sapwood.learn.packing import MicroBatch
from sapwood.learn.passes import backpropagate, infer
from sapwood.learn.replica import LocalReplica, MakeReplica
from sapwood.model.policy import Policy

Logprobs = Mapping[WeightedRow, Tensor]


@dataclass
class UpdateStats:
    """What a step's updates saw: a value for each update, or for each sampled token that they computed."""

    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    role_norms: list[tuple[str, float]] = field(default_factory=list)  # of each role's share of a gradient
    micro_batches: int = 0
    computed_tokens: int = 0
    entropies: list[float] = field(default_factory=list)
    kls: list[float] = field(default_factory=list)
    logprob_gaps: list[float] = field(
        default_factory=list
    )  # sampler's to learner's log-probs, at equal weights
    importance: list[float] = field(default_factory=list)
    clipped: list[bool] = field(default_factory=list)  # of the tokens with an advantage: by clipping

    @property
    def skipped(self) -> int:
        return sum(not math.isfinite(norm) for norm in self.grad_norms)

    def add(self, other: "UpdateStats") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


@dataclass
class UpdateInputs:
    """What holds through all the updates on one batch."""

    objective: Objective
    version: int  # of the weights before them
    behaviour: Logprobs = field(default_factory=dict)  # under those; empty for a single update
    reference: Logprobs = field(default_factory=dict)


class Learner:
    def __init__(
        self,
        policy: Policy,
        settings: LearnerSettings,
        temperature: float = 1.0,
        make_replica: MakeReplica = LocalReplica,
    ) -> None:
        self.policy = policy
        self.replica = make_replica(policy, settings)
        self.optimiser = self.replica.optimiser
        self._temperature = temperature

    def learn(
        self, updates: Iterable[Sequence[WeightedRow]], lr: float, objective: Objective = IMITATION
    ) -> UpdateStats:
        """One optimiser step for each set of rows. A set may come more than once."""
        needed = [rows for update in updates if (rows := _needed(update, objective))]
        lesson, measures = self._prepare(needed, objective), UpdateStats()
        for rows in needed:
            measures.add(self._backward(rows, lesson))
            measures.grad_norms.append(norm := self.replica.step(lr))
            if len(roles := {entry.row.role for entry in rows}) == 1:
                measures.role_norms.append((roles.pop(), norm))
            self.policy.version += math.isfinite(norm)
        self.replica.clear_gradients()
        if needed:
            self.replica.publish()
        return measures

    def backward(self, rows: Sequence[WeightedRow], objective: Objective = IMITATION) -> UpdateStats:
        """Leave the gradient of the rows' loss on the weights."""
        return self._backward(needed := _needed(rows, objective), self._prepare([needed], objective))

    def _prepare(self, updates: Sequence[Sequence[WeightedRow]], objective: Objective) -> UpdateInputs:
        lesson = UpdateInputs(objective, self.policy.version)
        rows = list(dict.fromkeys(row for rows in updates for row in rows))
        if len(updates) > 1:
            lesson.behaviour = self._read(rows)
        if objective.needs_reference:
            with self.replica.as_reference():
                lesson.reference = self._read(rows)
        return lesson

    def _read(self, rows: Sequence[WeightedRow]) -> Logprobs:
        def forward(rows: Sequence[Row]) -> Tensor:
            return self.replica.logprobs(rows, self._temperature)[0]

        return self.replica.packer.with_micro_batches(rows, lambda batches: infer(batches, forward))

    def _backward(self, rows: Sequence[WeightedRow], lesson: UpdateInputs) -> UpdateStats:
        return self.replica.packer.with_micro_batches(rows, functools.partial(self._gradient, lesson))

    def _gradient(self, lesson: UpdateInputs, batches: Sequence[MicroBatch[WeightedRow]]) -> UpdateStats:
        measures = UpdateStats(micro_batches=len(batches), computed_tokens=sum(b.tokens for b in batches))

        def forward(rows: Sequence[Row]) -> Tensor:
            logprobs, entropy = self.replica.logprobs(rows, self._temperature)
            if torch.is_grad_enabled():
                measures.entropies += entropy.tolist()
            return logprobs

        lasts = {batch.rows[0].row.role: batch for batch in batches}
        meter = self.replica.meter() if len(lasts) > 1 else None

        def note_norm(batch: MicroBatch[WeightedRow]) -> None:
            if meter and lasts[role := batch.rows[0].row.role] is batch:
                measures.role_norms.append((role, meter.added()))

        self.replica.clear_gradients()
        if batches:
            loss = functools.partial(self._loss, lesson, measures)
            separable = lesson.objective.tokenwise
            measures.losses.append(
                backpropagate(batches, forward, loss, separable=separable, after=note_norm)
            )
        return measures

    def _loss(
        self, lesson: UpdateInputs, measures: UpdateStats, rows: Sequence[WeightedRow], logprobs: Tensor
    ) -> Tensor:
        tensor, objective = self.policy.network.tensor, lesson.objective
        owners = [entry for entry in rows for _ in entry.row.sampled]
        behaviour = _joined(lesson.behaviour, rows) if lesson.behaviour else logprobs.detach()
        own = tensor([entry.sampled for entry in owners])
        drawn = tensor([logprob for entry in rows for logprob in entry.row.sampler_logprobs])
        tokens = Tokens(
            learner_logprobs=logprobs.clone(),  # its own node, whose gradient is the objective's alone
            behaviour_logprobs=behaviour,
            advantages=tensor([float(advantage) for entry in rows for advantage in entry.advantages]),
            episodes=tensor([entry.episode for entry in owners]),
            groups=tensor([entry.group for entry in owners]),
            drawn_logprobs=drawn.where(own, behaviour),
        )
        # A hook that named `tokens` would hold the graph that holds it, and the weights, for good.
        credited = tokens.advantages != 0
        tokens.learner_logprobs.register_hook(
            lambda slope: measures.clipped.extend((slope[credited] == 0).tolist())
        )
        fresh = tensor([version == lesson.version for entry in rows for version in _versions(entry, lesson)])
        measures.logprob_gaps += (behaviour - drawn)[own & fresh].abs().tolist()

        reference = _joined(lesson.reference, rows) if objective.needs_reference else None
        losses = objective.loss(tokens, **({"reference": reference} if objective.takes_reference else {}))
        if objective.importance != "none":
            by_episode = objective.importance == "sequence"
            weights = importance_weights(tokens, objective.importance_cap, by_episode=by_episode)
            measures.importance += weights.tolist()
            losses = losses * weights
        if reference is not None:
            measures.kls += (kl := kl_k3(logprobs, reference)).tolist()
            losses = losses + objective.kl * kl
        return (losses * tensor([entry.weight for entry in owners])).sum()


def _versions(entry: WeightedRow, lesson: UpdateInputs) -> Sequence[int]:
    return entry.row.versions or [lesson.version] * len(entry.row.sampled)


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
