"""Rank 0: all the shards as one `Replica`."""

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
from sapwood.core.errors import RunError
from sapwood.learn.optimiser import Optimiser
from sapwood.learn.packing import Packer, pack
from sapwood.learn.ranks.group import Group
from sapwood.learn.ranks.shard import Kind, Shard
from sapwood.learn.replica import ReplicaState
from sapwood.model.hardware import is_out_of_memory
from sapwood.model.policy import Policy

MOMENTS: tuple[Kind, ...] = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class _Placed:
    row: Row
    span: range  # of its sampled tokens among all


class Leader:
    optimiser: Optimiser

    def __init__(self, group: Group, shard: Shard) -> None:
        self._group, self._shard = group, shard
        self._owed: tuple[Tensor, list[list[int]]] | None = None  # log-probs, and each rank's places in them
        self.broken = False

    def __call__(self, policy: Policy, settings: LearnerSettings) -> "Leader":
        """Begin a stage, from the policy's weights."""
        vars(self).pop("optimiser", None)
        self._policy, self._has_start = policy, False
        self._all("begin", settings)
        self._all("scatter", "weights", wholes=policy.trained)
        self.optimiser = self._shard.optimiser
        self.packer = Packer(self._shard.network, settings, self._group.ranks)
        return self

    def logprobs(self, rows: Sequence[Row], temperature: float) -> tuple[Tensor, Tensor]:
        """The rows are shared out so that each rank computes about as many unique tokens."""
        ends = itertools.accumulate(len(row.sampled) for row in rows)
        placed = [
            _Placed(row, range(end - len(row.sampled), end)) for row, end in zip(rows, ends, strict=True)
        ]
        shares = pack(placed, sys.maxsize, as_tree=self._shard.network.on_tree, multiple=self._group.ranks)
        places = [[place for entry in share.rows for place in entry.span] for share in shares]
        dealt = [[entry.row for entry in share.rows] for share in shares]
        outputs = self._all("forward", dealt, temperature, torch.is_grad_enabled())
        tensor = self._policy.network.tensor
        order = tensor([*itertools.chain(*places)]).argsort()
        logprobs, entropy = (
            tensor([*itertools.chain(*parts)])[order] for parts in zip(*outputs, strict=True)
        )
        if torch.is_grad_enabled():
            self._owed = (logprobs.requires_grad_(), places)
        return logprobs, entropy

    def clear_gradients(self) -> None:
        self._all("clear_gradients")

    def meter(self) -> None:
        return None

    def step(self, lr: float) -> float:
        return self._all("step", lr, self.optimiser.skipped_in_a_row)

    def freeze_reference(self) -> None:
        self._all("freeze_reference")
        self._has_start = True

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        self._all("swap_with_start")
        try:
            yield
        finally:
            if not self.broken:
                self._all("swap_with_start")

    def publish(self) -> None:
        self._all("gather", "weights", into=self._policy.trained)

    def gathered(self, kind: Kind) -> dict[str, Tensor]:
        wholes = {
            name: torch.empty_like(weight, device="cpu") for name, weight in self._policy.trained.items()
        }
        self._all("gather", kind, into=wholes)
        return wholes

    def state(self) -> ReplicaState:
        moments = {
            key: step.clone() for key, step in self.optimiser.named_moments.items() if key.endswith("/step")
        }
        for kind in MOMENTS:
            moments |= {f"{name}/{kind}": whole for name, whole in self.gathered(kind).items()}
        return ReplicaState(self._policy.trained, moments, self.gathered("start") if self._has_start else {})

    def restore(self, filled: ReplicaState) -> None:
        names = list(filled.weights)
        self._all("scatter", "weights", wholes=filled.weights)
        self._all("set_adam_steps", {name: filled.moments[f"{name}/step"].item() for name in names})
        for kind in MOMENTS:
            self._all("scatter", kind, wholes={name: filled.moments[f"{name}/{kind}"] for name in names})
        if filled.reference:
            self._all("scatter", "start", wholes=filled.reference)

    def _all(self, method: str, *arguments: Any, **ours: Any) -> Any:
        """A backward pass stops at the log-probs that we handed out. It is finished here, before all else."""
        owed, self._owed = self._owed, None
        if owed and (slopes := owed[0].grad) is not None:
            self._all("backward", [slopes[places].tolist() for places in owed[1]])
        if self.broken:
            raise _lost("they are out of step")
        self.broken = True
        try:
            self._group.announce((method, *arguments))
            result = getattr(self._shard, method)(*arguments, **ours)
        except RuntimeError as error:
            raise _lost("memory ran out" if is_out_of_memory(error) else str(error)) from error
        except RunError:  # of the optimiser, once all have taken the step
            self.broken = False
            raise
        self.broken = False
        return result


def _lost(cause: str) -> RunError:
    first_line = cause.strip().partition("\n")[0]
    return RunError(
        f"A learner failed: {first_line[:200].rstrip('.')}. If it lacked memory, "
        "lower learner.micro_batch_tokens. "
        "Pass --resume, with any number of cluster.learners."
    )
