"""One rank's shard of the weights. Every public method is called on all ranks at once."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from sapwood.config.settings import LearnerSettings
from sapwood.core.episode import Row
from sapwood.core.errors import InputError
from sapwood.learn.optimiser import Optimiser
from sapwood.learn.ranks.group import RankGroup, Rendezvous
from sapwood.model.network import Network
from sapwood.model.policy import load_policy

TensorKind = Literal["weights", "gradients", "reference", "exp_avg", "exp_avg_sq"]

# A rank with nothing to do must still take part in gathering each layer, and in summing its gradient.
_DUMMY_ROW = Row(ids=[0, 0], sampled=[1])


class _RootModule(nn.Module):
    """FSDP gathers a module's weights when it is called, and `Network` calls only the parts of a model."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model = network.model
        self._network = network

    def forward(self, rows: Sequence[Row], temperature: float) -> tuple[Tensor, Tensor]:
        return self._network.logprobs(rows, temperature)


class Shard:
    """A model under FSDP2, with an optimiser for this rank's slice of each trained weight."""

    optimiser: Optimiser

    def __init__(self, rendezvous: Rendezvous, group: RankGroup) -> None:
        self._group = group
        self._policy = load_policy(rendezvous.model, rendezvous.seed, tuned=False)
        if len(set(group.gather(self._policy.digest))) > 1:
            raise InputError(
                f"{rendezvous.model.name} is not the same model on every learner's host. Copy it anew."
            )
        self.network = self._policy.network
        hardware = self._policy.hardware
        precision = MixedPrecisionPolicy(
            param_dtype=hardware.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        options: Any = {
            "mesh": init_device_mesh(hardware.device.type, (group.ranks,)),
            "mp_policy": precision,
        }
        for layer in self._policy.layers:
            fully_shard(layer, **options)
        # The root has the weights that are in no layer. They stay gathered for the backward pass, which
        # begins with them.
        self._root: Any = fully_shard(_RootModule(self.network), reshard_after_forward=False, **options)
        self._output: Tensor | None = None
        self.forward([], 1.0, with_gradient=False)  # FSDP settles where its shards lie on the first pass

        # Two views of the same memory: FSDP's DTensors, and our slices as plain tensors for the optimiser.
        self._sharded: dict[str, Any] = dict(self._policy.trained)
        self._local = {
            name: nn.Parameter(weight.to_local().detach()) for name, weight in self._sharded.items()
        }
        self._reference: dict[str, Tensor] = {}

    def begin_stage(self, settings: LearnerSettings) -> None:
        self._reference = {}
        vars(self).pop("optimiser", None)  # the new one needs its memory
        self._policy.checkpoint_layers(settings.gradient_checkpointing)
        self.optimiser = Optimiser(self._local, settings, _sum_over_ranks)

    def forward(self, shares: Sequence[Sequence[Row]], temperature: float, with_gradient: bool) -> list[Any]:
        """Compute our share of the rows. On rank 0, return the log-probs and entropies of every share."""
        with torch.set_grad_enabled(with_gradient):
            self._output, entropy = self._root(self._own(shares) or [_DUMMY_ROW], temperature)
        if not with_gradient:  # else the backward pass does it
            self._root.reshard()
        assert self._output is not None
        outputs = self._group.gather((self._output.tolist(), entropy.tolist()))
        return outputs[: len(shares)]  # the other ranks ran the dummy row

    def backward(self, gradients: Sequence[Sequence[float]]) -> None:
        """Finish the last `forward`, given the loss's gradient at each rank's log-probs."""
        assert self._output is not None
        gradient = self._output.new_tensor(self._own(gradients) or [0.0])
        # FSDP takes the mean over ranks, but the loss already has the whole minibatch's denominator.
        self._output.backward(gradient * self._group.ranks)
        self._output = None

    def clear_gradients(self) -> None:
        for weight in (*self._sharded.values(), *self._local.values()):
            weight.grad = None

    def step(self, lr: float, skipped_in_a_row: int) -> float:
        for name in self._local:
            self._local[name].grad = self._shard_of("gradients", name)
        # Only rank 0 counts skipped steps, so it alone raises, and the others stay for the checkpoint.
        self.optimiser.skipped_in_a_row = 0 if self._group.rank else skipped_in_a_row
        return self.optimiser.step(lr)

    def freeze_reference(self) -> None:
        self._reference = {name: weight.detach().clone() for name, weight in self._local.items()}

    @torch.no_grad()
    def swap_with_reference(self) -> None:
        for name, weight in self._local.items():
            present = weight.clone()
            weight.copy_(self._reference[name])
            self._reference[name] = present

    @torch.no_grad()
    def gather(self, kind: TensorKind, into: dict[str, Tensor] | None = None) -> None:
        """Copy the full tensors to rank 0's `into`, one at a time so that no device ever holds them all."""
        for name, like in self._sharded.items():
            sharded_tensor = DTensor.from_local(
                self._shard_of(kind, name),
                like.device_mesh,
                like.placements,
                shape=like.shape,
                stride=like.stride(),
            )
            full = sharded_tensor.full_tensor()  # a collective, so every rank must call it
            if into is not None:
                into[name].copy_(full)

    @torch.no_grad()
    def scatter(self, kind: TensorKind, full_tensors: dict[str, Tensor] | None = None) -> None:
        """Fill our slices from rank 0's `full_tensors`."""
        for name, like in self._sharded.items():
            local = self._shard_of(kind, name)
            if full_tensors is None:  # `distribute_tensor` takes its values from rank 0
                full = local.new_empty(like.shape)
            else:
                full = full_tensors[name].detach().to(local)
            local.copy_(distribute_tensor(full, like.device_mesh, like.placements).to_local())

    def set_adam_steps(self, steps: dict[str, float]) -> None:
        for name, weight in self._local.items():
            self.optimiser.moments[weight]["step"].fill_(steps[name])

    def _shard_of(self, kind: TensorKind, name: str) -> Tensor:
        """Return this rank's slice of a weight, or of what is kept for that weight."""
        weight = self._local[name]
        if kind == "gradients":
            gradient = self._sharded[name].grad
            return torch.zeros_like(weight) if gradient is None else gradient.to_local()
        if kind == "weights":
            return weight
        if kind == "reference":
            return self._reference[name]
        return self.optimiser.moments[weight][kind]

    def _own(self, shares: Sequence[Sequence[Any]]) -> Sequence[Any]:
        return shares[self._group.rank] if self._group.rank < len(shares) else ()


def _sum_over_ranks(values: Tensor) -> Tensor:
    total = values.sum()
    distributed.all_reduce(total)
    return total
