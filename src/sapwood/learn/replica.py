"""The weights that learn, with their optimiser."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from sapwood.config.settings import LearnerSettings
from sapwood.core.episode import Row
from sapwood.learn.optimiser import Optimiser
from sapwood.learn.packing import Packer
from sapwood.model.policy import Policy


@dataclass(frozen=True)
class ReplicaState:
    """What a checkpoint holds of it: whole tensors, however many ranks there are."""

    weights: Mapping[str, Tensor]
    moments: Mapping[str, Tensor]
    reference: Mapping[str, Tensor]


class GradientMeter:
    """Measures a gradient's parts as they are added up. It holds one more copy of the gradient."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights, self._so_far = weights, dict[str, Tensor]()

    def added(self) -> float:
        """The norm of what has come since the last call."""
        squares = 0.0
        for name, weight in self._weights.items():
            if (total := weight.grad) is not None:
                before = self._so_far.get(name)
                new = (total if before is None else before.sub_(total)).flatten()
                squares += (new @ new).item()
                self._so_far[name] = total.clone() if before is None else before.copy_(total)
        return math.sqrt(squares)


class Replica(Protocol):
    optimiser: Optimiser
    packer: Packer

    def logprobs(self, rows: Sequence[Row], temperature: float) -> tuple[Tensor, Tensor]:
        """As `Network.logprobs`. At most one backward pass follows, before the next call."""

    def clear_gradients(self) -> None: ...

    def meter(self) -> GradientMeter | None:
        """None if the gradient is not in one place."""

    def step(self, lr: float) -> float:
        """As `Optimiser.step`."""

    def freeze_reference(self) -> None: ...

    def as_reference(self) -> AbstractContextManager[None]: ...

    def publish(self) -> None:
        """Give the policy these weights."""

    def state(self) -> ReplicaState: ...

    def restore(self, filled: ReplicaState) -> None:
        """`filled` came from `state`, and has been written to."""


MakeReplica = Callable[[Policy, LearnerSettings], Replica]


class LocalReplica:
    """The policy's own weights, on one device."""

    def __init__(self, policy: Policy, settings: LearnerSettings) -> None:
        policy.clear_gradients()
        policy.checkpoint_layers(settings.gradient_checkpointing)
        self._policy = policy
        self.optimiser = Optimiser(policy.trained, settings)
        self.packer = Packer(policy.network, settings)

    def logprobs(self, rows: Sequence[Row], temperature: float) -> tuple[Tensor, Tensor]:
        return self._policy.network.logprobs(rows, temperature)

    def clear_gradients(self) -> None:
        self._policy.clear_gradients()

    def meter(self) -> GradientMeter:
        return GradientMeter(self._policy.trained)

    def step(self, lr: float) -> float:
        return self.optimiser.step(lr)

    def freeze_reference(self) -> None:
        self._policy.freeze_reference()

    def as_reference(self) -> AbstractContextManager[None]:
        return self._policy.as_reference()

    def publish(self) -> None:
        pass

    def state(self) -> ReplicaState:
        return ReplicaState(self.optimiser.weights, self.optimiser.named_moments, self._policy.reference)

    def restore(self, filled: ReplicaState) -> None:
        pass
