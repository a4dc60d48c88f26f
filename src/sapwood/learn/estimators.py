"""Models that learn beside the policy, and annotate its episodes for a credit rule."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, pvariance

import torch
from torch import Tensor

from sapwood.config.settings import Recipe
from sapwood.core.episode import Credited, Episode, Row
from sapwood.credit.gae import Estimates
from sapwood.learn.optimiser import Optimiser
from sapwood.learn.packing import MicroBatch, Packer
from sapwood.learn.passes import backpropagate, infer
from sapwood.model.policy import Policy
from sapwood.model.scalar import ScalarModel

Figures = dict[str, float | None]


@dataclass(frozen=True, eq=False)
class _Part:
    """One row of an episode, whose `sampled` positions are those to estimate at."""

    row: Row
    episode: int
    places: slice  # of its estimates among the episode's


class Estimator(ABC):
    def __init__(self, policy: Policy, recipe: Recipe) -> None:
        self._lr = recipe.critic.lr or recipe.critic.lr_factor * (recipe.learner.lr or 0)
        self._model = ScalarModel(policy.network, self._lr, recipe.critic.freeze_attention)
        self.optimiser = Optimiser(self._model.trained, recipe.learner)
        self._settings, self._packer = recipe.critic, Packer(self._model.network, recipe.learner)

    def estimate(self, episodes: Sequence[Episode]) -> Estimates:
        estimates: dict[str, list[float]] = {episode.id: [] for episode in episodes}
        outputs = self._packer.with_micro_batches(
            self._parts(episodes), lambda batches: infer(batches, self._model)
        )
        for part in sorted(outputs, key=lambda part: part.places.start):
            estimates[episodes[part.episode].id] += outputs[part].tolist()
        return estimates

    @abstractmethod
    def fit(self, batch: Sequence[Credited], estimates: Estimates) -> Figures:
        """`estimates` are those of the weights before this. Returns what it measured."""

    def _positions(self, row: Row) -> list[int]:
        return row.sampled

    def _descend(
        self, episodes: Sequence[Episode], loss: Callable[[Sequence[_Part], Tensor], Tensor], separable: bool
    ) -> float | None:
        def gradient(batches: Sequence[MicroBatch[_Part]]) -> float:
            self._model.clear_gradients()
            return backpropagate(batches, self._model, loss, separable=separable)

        parts, losses = self._parts(episodes), []
        for _ in range(self._settings.epochs if parts else 0):
            losses.append(self._packer.with_micro_batches(parts, gradient))
            self.optimiser.step(self._lr)
            self._model.clear_gradients()
        return fmean(losses) if losses else None

    def _parts(self, episodes: Sequence[Episode]) -> list[_Part]:
        parts = []
        for number, episode in enumerate(episodes):
            rows = [
                Row(row.ids, at, images=row.images) for row in episode.rows() if (at := self._positions(row))
            ]
            ends = itertools.accumulate(len(row.sampled) for row in rows)
            parts += [
                _Part(r, number, slice(end - len(r.sampled), end)) for r, end in zip(rows, ends, strict=True)
            ]
        return parts


class Critic(Estimator):
    """The return to expect before each sampled token."""

    def fit(self, batch: Sequence[Credited], estimates: Estimates) -> Figures:
        before = [estimates[entry.episode.id] for entry in batch]
        targets = [e.returns or [e.episode.reward or 0.0] * e.episode.sampled_tokens for e in batch]
        count = sum(map(len, targets))

        def loss(parts: Sequence[_Part], values: Tensor) -> Tensor:
            old, target = (
                values.new_tensor([value for part in parts for value in table[part.episode][part.places]])
                for table in (before, targets)
            )
            return value_losses(values, old, target, self._settings.clip).sum() / count

        return {
            "critic/loss": self._descend([entry.episode for entry in batch], loss, separable=True),
            "critic/explained_variance": explained_variance(
                [*itertools.chain(*before)], [*itertools.chain(*targets)]
            ),
        }


class Progress(Estimator):
    """SPA's share of the reward for each turn, read at the end of its reply."""

    def fit(self, batch: Sequence[Credited], estimates: Estimates) -> Figures:
        episodes = [entry.episode for entry in batch]
        rewards = [episode.reward or 0.0 for episode in episodes]

        def loss(parts: Sequence[_Part], shares: Tensor) -> Tensor:
            owners = self._model.network.tensor([part.episode for part in parts for _ in part.row.sampled])
            totals = shares.new_zeros(len(episodes)).index_add(0, owners, shares)
            return (totals - shares.new_tensor(rewards)).square().mean()

        totals = [sum(estimates[episode.id]) for episode in episodes]
        return {
            "progress/loss": self._descend(episodes, loss, separable=False),
            "progress/explained_variance": explained_variance(totals, rewards),
        }

    def _positions(self, row: Row) -> list[int]:
        return row.turn_ends


ESTIMATORS: dict[str, type[Estimator]] = {"values": Critic, "progress": Progress}  # by a rule's parameter


def value_losses(values: Tensor, before: Tensor, targets: Tensor, clip: float) -> Tensor:
    held = values.clamp(before - clip, before + clip)
    return torch.maximum((values - targets).square(), (held - targets).square()) / 2


def explained_variance(estimates: Sequence[float], targets: Sequence[float]) -> float | None:
    """None if the targets do not vary."""
    if not targets or (spread := pvariance(targets)) < 1e-12:
        return None
    return 1 - pvariance([target - value for target, value in zip(targets, estimates, strict=True)]) / spread
