"""The CPU's `RowKernels`: our own, and torch's for a machine on which ours cannot be built."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from sapwood.model.cpu import kernels
from sapwood.model.lean import RotaryKernels, RowKernels


def _inverse_root_mean_square(x: Tensor, epsilon: float) -> Tensor:
    return x.norm(dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return (x * _inverse_root_mean_square(x, epsilon)).mul_(weight)


def _rms_norm_backward(gradient: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    scale = _inverse_root_mean_square(x, epsilon)
    # Borrow the one kernel of a layer norm, with a mean of zero.
    x_gradient, weight_gradient, _ = torch.ops.aten.native_layer_norm_backward(
        gradient, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
    )
    # That kernel centres the gradient, which an RMS norm does not, so add the mean back.
    mean = (gradient @ weight)[..., None] * scale / len(weight)
    return x_gradient.add_(mean), weight_gradient


def _silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


def _silu_gate_backward(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    gate_gradient = gradient * up
    torch.ops.aten.silu_backward.grad_input(gate_gradient, gate, grad_input=gate_gradient)
    return gate_gradient, silu(gate).mul_(gradient)


TORCH_KERNELS = RowKernels(_rms_norm, _rms_norm_backward, _silu_gate, _silu_gate_backward)
ROW_KERNELS = RotaryKernels(
    kernels.rms_norm, kernels.rms_norm_backward, kernels.silu_gate, kernels.silu_gate_backward, kernels.rotate
)
