"""A copy of the policy with a scalar head, and its optimiser: the network of a critic."""

from collections.abc import Callable, Sequence
from statistics import fmean

from torch import Tensor

from sapwood.config.algorithms import CriticSettings
from sapwood.config.settings import LearnerSettings
from sapwood.core.episode import Episode, Row
from sapwood.core.metrics import Estimates
from sapwood.learn.episode_rows import EpisodeRow, episode_rows, read_outputs
from sapwood.learn.optimiser import Optimiser
from sapwood.learn.packing import MicroBatch, Packer
from sapwood.learn.passes import backpropagate
from sapwood.model.policy import Policy
from sapwood.model.scalar import ScalarModel

Positions = Callable[[Row], list[int]]
# It gets some of the outputs, and the index of each among all the episodes' outputs in order.
Loss = Callable[[Tensor, Sequence[int]], Tensor]


class ValueModel:
    """Predicts a number at chosen positions of episodes, and learns by a loss on those numbers."""

    def __init__(self, policy: Policy, settings: CriticSettings, learner: LearnerSettings) -> None:
        self.settings = settings
        self._lr = settings.lr or settings.lr_factor * (learner.lr or 0)
        self._model = ScalarModel(policy.network, self._lr, settings.freeze_attention)
        self.optimiser = Optimiser(self._model.trained, learner)
        self._packer = Packer(self._model.network, learner)

    def predict(self, episodes: Sequence[Episode], positions: Positions) -> Estimates:
        return read_outputs(episodes, _rows(episodes, positions), self._packer, self._model)

    def fit(
        self, episodes: Sequence[Episode], positions: Positions, loss: Loss, *, tokenwise: bool
    ) -> float | None:
        """Make `critic.epochs` updates, and return their mean loss, or None if there is nothing to fit.

        A `tokenwise` loss is a sum over outputs, so it can be given one micro-batch at a time.
        """
        rows = _rows(episodes, positions)
        if not rows:
            return None

        def loss_of_rows(some_rows: Sequence[EpisodeRow], outputs: Tensor) -> Tensor:
            return loss(outputs, [index for row in some_rows for index in row.indices])

        def compute_gradient(batches: Sequence[MicroBatch[EpisodeRow]]) -> float:
            self._model.clear_gradients()  # a pass that ran out of memory may have left some
            return backpropagate(batches, self._model, loss_of_rows, tokenwise=tokenwise)

        losses = []
        for _ in range(self.settings.epochs):
            losses.append(self._packer.with_micro_batches(rows, compute_gradient))
            self.optimiser.step(self._lr)
            self._model.clear_gradients()
        return fmean(losses)


def _rows(episodes: Sequence[Episode], positions: Positions) -> list[EpisodeRow]:
    return episode_rows(episodes, lambda row: Row(row.ids, positions(row), images=row.images))
