"""The models that a piece can use beside the policy: frozen ones, and estimators that learn."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from statistics import pvariance
from typing import TYPE_CHECKING, Protocol

from sapwood.chat.models import ChatModel
from sapwood.core.episode import Credited, Episode, Row
from sapwood.core.metrics import Estimates, Metrics

if TYPE_CHECKING:
    from sapwood.learn.value_model import ValueModel

MIN_VARIANCE = 1e-12


class FrozenModel(Protocol):
    """A model that is not trained and scores the policy's tokens, such as a teacher."""

    def logprobs(self, episodes: Sequence[Episode]) -> Estimates:
        """Return, by episode id, its log-prob of each sampled token at the rollout's temperature."""


class Models(Protocol):
    """The models that a piece's extras can open. They stay open until the run ends."""

    def frozen(self, name: str) -> FrozenModel:
        """Load a model that has the policy's tokenizer, on the policy's device."""

    def starting_model(self) -> ChatModel:
        """Load a frozen copy of the model that the run starts from, to chat with."""


class Estimator(ABC):
    """A copy of the policy with a scalar head, such as a critic, which learns under `[critic]`.

    As an extra of an advantage estimator, it gives that piece its estimates for the batch, by episode id.
    Each stage has a new one, and checkpoints hold its weights and its optimiser.
    """

    def __init__(self, model: ValueModel) -> None:
        self.model = model

    def positions(self, row: Row) -> list[int]:
        """Return the positions of a row that get an estimate, each from the tokens before it."""
        return row.sampled

    def estimate(self, episodes: Sequence[Episode]) -> Estimates:
        return self.model.predict(episodes, self.positions)

    @abstractmethod
    def fit(self, credited: Sequence[Credited], estimates: Estimates) -> Metrics:
        """Train on a step's episodes with `self.model.fit`. `estimates` are those from before that."""


def explained_variance(estimates: Sequence[float], targets: Sequence[float]) -> float | None:
    """Return 1 - Var(target - estimate) / Var(target), or None if the targets do not vary."""
    variance = pvariance(targets) if targets else 0.0
    if variance < MIN_VARIANCE:
        return None
    errors = [target - estimate for target, estimate in zip(targets, estimates, strict=True)]
    return 1 - pvariance(errors) / variance
