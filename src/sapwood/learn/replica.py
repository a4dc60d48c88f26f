"""The weights that learn, with their optimiser: here on one device, and in `ranks/` on several."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from sapwood.config.settings import LearnerSettings
from sapwood.core.episode import Row
from sapwood.learn.optimiser import Optimiser, sum_of_squares
from sapwood.learn.packing import Packer
from sapwood.model.activations import ActivationMemory, Activations
from sapwood.model.hardware import BYTES_PER_GB, available_memory_bytes
from sapwood.model.policy import Policy
from sapwood.model.prefixes import SharedPrefixes

# By default, activations take a multiple of the weights and those of some rows. That keeps a step near the
# memory of a plain trainer that holds one row at a time. In int16, the optimiser and each row take less.
REUSE_IN_WEIGHTS_AND_ROWS = {"float32": (1.25, 1), "int16": (0.75, 5)}
REUSE_SHARE = 1 / 3  # of the free memory, at most
MIN_REUSE_BYTES = 100e6  # for a model so small that its weights say nothing


@dataclass(frozen=True)
class ReplicaState:
    """What a checkpoint holds of a replica: full tensors, however many ranks there are."""

    weights: Mapping[str, Tensor]
    moments: Mapping[str, Tensor]
    reference: Mapping[str, Tensor]


class GradientMeter:
    """Measures a gradient's parts as they are added up. It holds one more copy of the gradient."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self._previous: dict[str, Tensor] = {}

    def norm_added(self) -> float:
        """Return the norm of what the gradient has gained since the last call."""
        squares = 0.0
        for name, weight in self._weights.items():
            gradient = weight.grad
            if gradient is None:
                continue
            previous = self._previous.get(name)
            # The difference is taken in place, with a sign that the norm does not see.
            change = gradient if previous is None else previous.sub_(gradient)
            squares += sum_of_squares(change).item()
            self._previous[name] = gradient.clone() if previous is None else previous.copy_(gradient)
        return math.sqrt(squares)


class Replica(Protocol):
    """All that a `Learner` needs of the weights, wherever they are."""

    optimiser: Optimiser
    packer: Packer

    def logprobs(
        self, rows: Sequence[Row], temperature: float, prefixes: SharedPrefixes
    ) -> tuple[Tensor, Tensor]:
        """Do as `Network.logprobs` does. At most one backward pass follows, before the next call."""

    def keep_activations(self, temperature: float) -> None:
        """Have the policy's next sampling keep what would save `logprobs` time, if anything would."""

    def clear_gradients(self) -> None: ...

    def meter(self) -> GradientMeter | None:
        """Return a meter of the gradient, or None if the gradient is sharded."""

    def step(self, lr: float) -> float:
        """Do as `Optimiser.step` does."""

    def freeze_reference(self) -> None:
        """Make the present weights the reference model."""

    def as_reference(self) -> AbstractContextManager[None]:
        """Compute with the reference weights for a while."""

    def publish(self) -> None:
        """Give the policy these weights."""

    def state(self) -> ReplicaState:
        """Return the tensors to save, or to fill from a checkpoint and pass to `restore`."""

    def restore(self, state: ReplicaState) -> None:
        """Take up tensors that came from `state()`, and have been filled since."""


MakeReplica = Callable[[Policy, LearnerSettings], Replica]


class LocalReplica:
    """A `Replica` that trains the policy's own weights in place, on one device."""

    def __init__(self, policy: Policy, settings: LearnerSettings) -> None:
        policy.clear_gradients()
        policy.checkpoint_layers(settings.gradient_checkpointing)
        self._policy = policy
        self.optimiser = Optimiser(policy.trained, settings, is_compact=policy.hardware.is_int16)
        self.packer = Packer(policy.network, settings)
        self._memory = _activation_memory(policy, settings)

    def logprobs(
        self, rows: Sequence[Row], temperature: float, prefixes: SharedPrefixes
    ) -> tuple[Tensor, Tensor]:
        activations = self._policy.activations
        if activations and not activations.are_current:  # as under the reference model
            activations = None
        return self._policy.network.logprobs(rows, temperature, prefixes, activations)

    def keep_activations(self, temperature: float) -> None:
        policy = self._policy
        if self._memory:
            policy.activations = Activations(
                policy.network.model, policy.reusable_outputs, self._memory, temperature
            )

    def clear_gradients(self) -> None:
        self._policy.clear_gradients()

    def meter(self) -> GradientMeter:
        return GradientMeter(self._policy.trained)

    def step(self, lr: float) -> float:
        self._policy.activations = None
        return self.optimiser.step(lr)

    def freeze_reference(self) -> None:
        self._policy.freeze_reference()

    def as_reference(self) -> AbstractContextManager[None]:
        return self._policy.as_reference()

    def publish(self) -> None:
        """Do nothing, since these weights are the policy's own."""

    def state(self) -> ReplicaState:
        return ReplicaState(self.optimiser.weights, self.optimiser.named_moments, self._policy.reference)

    def restore(self, state: ReplicaState) -> None:
        """Do nothing, since the tensors that were filled are the live ones."""


def _activation_memory(policy: Policy, settings: LearnerSettings) -> ActivationMemory | None:
    # Checkpointing computes each layer again, and says that memory is short.
    if not policy.reusable_outputs or settings.gradient_checkpointing or settings.reuse_gb == 0:
        return None
    weights = sum(weight.nbytes for weight in policy.network.model.parameters())
    # Gradients and a micro-batch are yet to come, and each takes about as much as the weights.
    spare = available_memory_bytes() - 2 * weights
    if spare <= 0:
        return None
    if settings.reuse_gb:
        asked = min(settings.reuse_gb * BYTES_PER_GB, spare)
        return ActivationMemory(asked, asked)
    multiple, rows = REUSE_IN_WEIGHTS_AND_ROWS[policy.hardware.dtype_name]
    return ActivationMemory(max(multiple * weights, MIN_REUSE_BYTES), REUSE_SHARE * spare, rows)
