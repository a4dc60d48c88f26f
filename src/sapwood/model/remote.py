from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TypeVar

from sapwood.model.policy import Policy, WeightsKey
from sapwood.model.sampler import SamplerUsage

T = TypeVar("T")


class RemoteEngine(ABC):
    """An `Engine` whose samplers are elsewhere, and need nothing of this thread but new weights."""

    usage = SamplerUsage(None, None)
    capacity = 0  # until they have started

    def __init__(self, policy: Policy, held: WeightsKey | None) -> None:
        self._policy, self._held = policy, held

    @abstractmethod
    def publish(self) -> None:
        """Send the policy's weights as they are."""

    def sync_weights(self) -> None:
        if self._held != self._policy.key:
            self.publish()
            self._held = self._policy.key

    def check_step(self, gaps: Sequence[float]) -> None:  # noqa: B027
        """Samplers that run our own code, in the learner's type, cannot drift."""

    def serve(self, work: Future[T]) -> T:
        try:
            return work.result()
        finally:
            work.cancel()
