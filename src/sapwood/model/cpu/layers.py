"""RMS norms and gated MLPs that keep half as much for the backward pass.

A module is recognised by what it computes, not by its class: one that differs keeps its own code.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from sapwood.model.cpu import kernels
from sapwood.model.recompute import recomputable

_TOLERANCE = 1e-5


def use_lean_layers(model: nn.Module, *, with_kernels: bool) -> None:
    """Replace what can be, by our own kernels or else by torch's."""
    rms_norm = functools.partial(_rms_norm, _KernelRMSNorm if with_kernels else _RMSNorm)
    gated_mlp = functools.partial(_gated_mlp, _KernelSiluGate if with_kernels else _SiluGate)
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm") and _computes(module, rms_norm, "weight"):
            module.forward = functools.partial(rms_norm, module)
        elif type(module).__name__.endswith("MLP") and _computes(module, gated_mlp, "gate_proj.weight"):
            module.forward = functools.partial(gated_mlp, module)


def is_lean(module: nn.Module) -> bool:
    return getattr(module.forward, "func", None) in (_rms_norm, _gated_mlp)


@torch.no_grad()
def _computes(module: nn.Module, forward: Callable[[Any, Tensor], Tensor], first_weight: str) -> bool:
    """Say whether `forward` gives what the module gives. `first_weight` tells the width of its input."""
    try:
        owner, _, name = first_weight.rpartition(".")
        width = getattr(module.get_submodule(owner), name).shape[-1]
        # Small inputs show the epsilon, and large ones any clamp.
        scales = torch.tensor([1e-4, 1.0, 1e3])[:, None]
        x = (scales * torch.randn(3, width, generator=torch.Generator().manual_seed(0)))[None]
        ours = forward(module, x)
        expected = module(x)
        errors = (ours - expected).norm(dim=-1)
        return bool((errors < _TOLERANCE * expected.norm(dim=-1)).all())
    except (AttributeError, RuntimeError, TypeError):
        return False


def _gated_mlp(gate: Any, mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(recomputable(gate.apply, mlp.gate_proj(x), mlp.up_proj(x)))


def _rms_norm(normalise: Any, norm: Any, x: Tensor) -> Tensor:
    return recomputable(normalise.apply, x, norm.weight, norm.variance_epsilon)


class _KernelSiluGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return kernels.silu_gate(gate, up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.silu_gate_backward(gradient, *ctx.saved_tensors)


class _KernelRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.epsilon = epsilon
        ctx.save_for_backward(x, weight)
        return kernels.rms_norm(x, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        return *kernels.rms_norm_backward(gradient, x, weight, ctx.epsilon), None


class _SiluGate(torch.autograd.Function):
    """Computes `silu(gate) * up`, and saves only its inputs, where autograd would save `silu(gate)` too."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gate_gradient = gradient * up
        torch.ops.aten.silu_backward.grad_input(gate_gradient, gate, grad_input=gate_gradient)
        return gate_gradient, silu(gate).mul_(gradient)


class _RMSNorm(torch.autograd.Function):
    """An RMS norm that saves its input and one number a token, and not the normalised input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        # 1 / sqrt(mean(x^2) + epsilon), of shape [..., 1]
        scale = x.norm(dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        # Borrow the one kernel of a layer norm, with a mean of zero.
        wanted = [True, ctx.needs_input_grad[1], False]
        x_gradient, weight_gradient, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        # That kernel centres the gradient, which an RMS norm does not, so add the mean back.
        mean = (gradient @ weight)[..., None] * scale / len(weight)
        return x_gradient.add_(mean), weight_gradient, None
