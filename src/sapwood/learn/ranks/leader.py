"""Rank 0, which presents all the shards to the learner as one `Replica`."""

import contextlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sapwood.config.settings import LearnerSettings
from sapwood.core.episode import Row
from sapwood.core.errors import RunError, first_line
from sapwood.learn.optimiser import Optimiser
from sapwood.learn.packing import Packer, pack
from sapwood.learn.ranks.group import RankGroup
from sapwood.learn.ranks.shard import Shard, TensorKind
from sapwood.learn.replica import ReplicaState
from sapwood.model.hardware import is_out_of_memory
from sapwood.model.policy import Policy
from sapwood.model.prefixes import SharedPrefixes

MOMENTS: tuple[TensorKind, ...] = ("exp_avg", "exp_avg_sq")
MAX_QUOTED = 200  # characters of another error's message


@dataclass(frozen=True)
class _IndexedRow:
    row: Row
    indices: range  # of its sampled tokens among those of all rows


@dataclass(frozen=True)
class _PendingBackward:
    """Log-probs that the learner was given, whose gradient the ranks have yet to receive."""

    logprobs: Tensor  # [sampled]
    rank_indices: list[list[int]]  # which of them each rank computed


class Leader:
    """Has every rank, this one included, call the same method of its `Shard`."""

    optimiser: Optimiser

    def __init__(self, group: RankGroup, shard: Shard) -> None:
        self._group = group
        self._shard = shard
        self._pending: _PendingBackward | None = None
        self.broken = False  # a call was cut off, so the ranks may wait in different collectives

    def __call__(self, policy: Policy, settings: LearnerSettings) -> "Leader":
        """Begin a stage from the policy's weights. This is the `MakeReplica` of a sharded learner."""
        vars(self).pop("optimiser", None)  # the new one needs its memory
        self._policy = policy
        self._has_reference = False
        self._call_all("begin_stage", settings)
        self._call_all("scatter", "weights", full_tensors=policy.trained)
        self.optimiser = self._shard.optimiser
        self.packer = Packer(self._shard.network, settings, self._group.ranks)
        return self

    def logprobs(
        self, rows: Sequence[Row], temperature: float, prefixes: SharedPrefixes
    ) -> tuple[Tensor, Tensor]:
        # Each rank gathers a layer's weights for one pass at a time, so no pass is kept for later ones.
        ends = itertools.accumulate(len(row.sampled) for row in rows)
        indexed = [
            _IndexedRow(row, range(end - len(row.sampled), end)) for row, end in zip(rows, ends, strict=True)
        ]
        # Without a budget, `pack` makes a share for each rank, with about as many unique tokens in each.
        shares = pack(indexed, sys.maxsize, as_tree=self._shard.network.on_tree, multiple=self._group.ranks)
        rank_rows = [[entry.row for entry in share.rows] for share in shares]
        rank_indices = [[index for entry in share.rows for index in entry.indices] for share in shares]
        outputs = self._call_all("forward", rank_rows, temperature, torch.is_grad_enabled())

        # The outputs come rank by rank, so put them back in the order of `rows`.
        tensor = self._policy.network.tensor
        order = tensor([index for indices in rank_indices for index in indices]).argsort()
        logprobs = tensor([value for rank_logprobs, _ in outputs for value in rank_logprobs])[order]
        entropy = tensor([value for _, rank_entropy in outputs for value in rank_entropy])[order]
        if torch.is_grad_enabled():
            self._pending = _PendingBackward(logprobs.requires_grad_(), rank_indices)
        return logprobs, entropy

    def keep_activations(self, temperature: float) -> None:
        """Do nothing, since the sampler's activations are on none of the other ranks."""

    def clear_gradients(self) -> None:
        self._call_all("clear_gradients")

    def meter(self) -> None:
        return None

    def step(self, lr: float) -> float:
        return self._call_all("step", lr, self.optimiser.skipped_in_a_row)

    def freeze_reference(self) -> None:
        self._call_all("freeze_reference")
        self._has_reference = True

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        self._call_all("swap_with_reference")
        try:
            yield
        finally:
            if not self.broken:
                self._call_all("swap_with_reference")

    def publish(self) -> None:
        self._call_all("gather", "weights", into=self._policy.trained)

    def gathered(self, kind: TensorKind) -> dict[str, Tensor]:
        """Return the full tensors of one kind, in main memory."""
        weights = self._policy.trained
        full_tensors = {name: torch.empty_like(weight, device="cpu") for name, weight in weights.items()}
        self._call_all("gather", kind, into=full_tensors)
        return full_tensors

    def state(self) -> ReplicaState:
        # Adam's step counts are the same on every rank, so ours will do.
        named_moments = self.optimiser.named_moments
        moments = {key: step.clone() for key, step in named_moments.items() if key.endswith("/step")}
        for kind in MOMENTS:
            moments |= {f"{name}/{kind}": moment for name, moment in self.gathered(kind).items()}
        reference = self.gathered("reference") if self._has_reference else {}
        return ReplicaState(self._policy.trained, moments, reference)

    def restore(self, state: ReplicaState) -> None:
        names = list(state.weights)
        self._call_all("scatter", "weights", full_tensors=state.weights)
        self._call_all("set_adam_steps", {name: state.moments[f"{name}/step"].item() for name in names})
        for kind in MOMENTS:
            moments = {name: state.moments[f"{name}/{kind}"] for name in names}
            self._call_all("scatter", kind, full_tensors=moments)
        if state.reference:
            self._call_all("scatter", "reference", full_tensors=state.reference)

    def _call_all(self, method: str, *arguments: Any, **rank_0_only: Any) -> Any:
        """Call a method of the shard on every rank, and return our own result."""
        # The learner does not say when its backward pass is over, so the next call finishes it.
        self._finish_backward()
        if self.broken:
            raise _learner_failure("they are out of step")
        self.broken = True  # until the call returns, so that Ctrl-C leaves it set too
        try:
            self._group.broadcast((method, *arguments))
            result = getattr(self._shard, method)(*arguments, **rank_0_only)
        except RuntimeError as error:
            raise _learner_failure("memory ran out" if is_out_of_memory(error) else str(error)) from error
        except RunError:  # of the optimiser, once all have taken the step
            self.broken = False
            raise
        self.broken = False
        return result

    def _finish_backward(self) -> None:
        """Send each rank the gradient of its log-probs.

        The learner's backward pass stops at the log-probs that we gave it, which are a leaf. The rest of the
        graph is on the ranks.
        """
        pending = self._pending
        self._pending = None
        if pending and pending.logprobs.grad is not None:
            gradient = pending.logprobs.grad
            self._call_all("backward", [gradient[indices].tolist() for indices in pending.rank_indices])


def _learner_failure(cause: str) -> RunError:
    quoted = first_line(cause)[:MAX_QUOTED].rstrip(".")
    return RunError(
        f"A learner failed: {quoted}. If it lacked memory, lower learner.micro_batch_tokens. "
        "Pass --resume, with any number of cluster.learners."
    )
