"""One rank's part. Every public method is called on all ranks at once."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from sapwood.config.settings import LearnerSettings
from sapwood.core.episode import Row
from sapwood.learn.optimiser import Optimiser
from sapwood.learn.ranks.group import Group, Rendezvous
from sapwood.model.network import Network
from sapwood.model.policy import load_policy

Kind = Literal["weights", "gradients", "start", "exp_avg", "exp_avg_sq"]

# A rank with nothing to do must still take part in gathering each layer, and in summing its gradient.
_IDLE = Row([0, 0], [1])


class _Root(nn.Module):
    """FSDP gathers a module's weights when it is called, and `Network` calls only the parts of a model."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model, self._network = network.model, network

    def forward(self, rows: Sequence[Row], temperature: float) -> tuple[Tensor, Tensor]:
        return self._network.logprobs(rows, temperature)


class Shard:
    optimiser: Optimiser

    def __init__(self, rendezvous: Rendezvous, group: Group) -> None:
        self._group = group
        self._policy = load_policy(rendezvous.model, rendezvous.seed, tuned=False)
        self.network, hardware = self._policy.network, self._policy.hardware
        precision = MixedPrecisionPolicy(hardware.dtype, torch.float32, cast_forward_inputs=False)
        options: Any = {
            "mesh": init_device_mesh(hardware.device.type, (group.ranks,)),
            "mp_policy": precision,
        }
        for layer in self._policy.layers:
            fully_shard(layer, **options)
        self._root: Any = fully_shard(_Root(self.network), reshard_after_forward=False, **options)
        self._output: Tensor | None = None
        self.forward([], 1.0, with_gradient=False)  # FSDP settles where its shards lie on the first pass
        self._sharded = dict[str, Any](self._policy.trained)
        self._local = {name: nn.Parameter(w.to_local().detach()) for name, w in self._sharded.items()}
        self._start: dict[str, Tensor] = {}

    def begin(self, settings: LearnerSettings) -> None:
        """A stage."""
        self._start = {}
        vars(self).pop("optimiser", None)  # the new one needs its memory
        self._policy.checkpoint_layers(settings.gradient_checkpointing)
        self.optimiser = Optimiser(self._local, settings, _total)

    def forward(self, shares: Sequence[Sequence[Row]], temperature: float, with_gradient: bool) -> list[Any]:
        """Each rank's log-probs and entropies."""
        with torch.set_grad_enabled(with_gradient):
            self._output, entropy = self._root(self._own(shares) or [_IDLE], temperature)
        if not with_gradient:
            self._root.reshard()
        assert self._output is not None
        return self._group.collect((self._output.tolist(), entropy.tolist()))[: len(shares)]

    def backward(self, slopes: Sequence[Sequence[float]]) -> None:
        assert self._output is not None
        # FSDP takes the mean over ranks, and the slopes already hold the whole update's denominator.
        self._output.backward(self._output.new_tensor(self._own(slopes) or [0.0]) * self._group.ranks)
        self._output = None

    def clear_gradients(self) -> None:
        for weight in (*self._sharded.values(), *self._local.values()):
            weight.grad = None

    def step(self, lr: float, skipped_in_a_row: int) -> float:
        for name in self._local:
            self._local[name].grad = self._part("gradients", name)
        # Rank 0 gives up for all.
        self.optimiser.skipped_in_a_row = 0 if self._group.rank else skipped_in_a_row
        return self.optimiser.step(lr)

    def freeze_reference(self) -> None:
        self._start = {name: weight.detach().clone() for name, weight in self._local.items()}

    @torch.no_grad()
    def swap_with_start(self) -> None:
        for name, weight in self._local.items():
            present = weight.clone()
            weight.copy_(self._start[name])
            self._start[name] = present

    @torch.no_grad()
    def gather(self, kind: Kind, into: dict[str, Tensor] | None = None) -> None:
        """One tensor at a time, so that no device ever holds them all. Only rank 0 has `into`."""
        for name, like in self._sharded.items():
            spread = DTensor.from_local(
                self._part(kind, name),
                like.device_mesh,
                like.placements,
                shape=like.shape,
                stride=like.stride(),
            )
            whole = spread.full_tensor()
            if into is not None:
                into[name].copy_(whole)

    @torch.no_grad()
    def scatter(self, kind: Kind, wholes: dict[str, Tensor] | None = None) -> None:
        for name, like in self._sharded.items():
            part = self._part(kind, name)
            whole = part.new_empty(like.shape) if wholes is None else wholes[name].detach().to(part)
            part.copy_(distribute_tensor(whole, like.device_mesh, like.placements).to_local())

    def set_adam_steps(self, steps: dict[str, float]) -> None:
        for name, weight in self._local.items():
            self.optimiser.moments[weight]["step"].fill_(steps[name])

    def _part(self, kind: Kind, name: str) -> Tensor:
        weight = self._local[name]
        if kind == "gradients":
            gradient = self._sharded[name].grad
            return torch.zeros_like(weight) if gradient is None else gradient.to_local()
        if kind == "weights":
            return weight
        return self._start[name] if kind == "start" else self.optimiser.moments[weight][kind]

    def _own(self, shares: Sequence[Sequence[Any]]) -> Sequence[Any]:
        return shares[self._group.rank] if self._group.rank < len(shares) else ()


def _total(values: Tensor) -> Tensor:
    distributed.all_reduce(total := values.sum())
    return total
