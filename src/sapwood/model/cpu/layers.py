"""RMS norms and gated MLPs that keep half as much for the backward pass.

A module is recognised by what it computes, not by its class: one that differs keeps its own code.
"""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from sapwood.model.transient import transient


def use_lean_layers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm") and _computes(module, _rms_norm, "weight"):
            module.forward = types.MethodType(_rms_norm, module)
        elif type(module).__name__.endswith("MLP") and _computes(module, _gated_mlp, "gate_proj.weight"):
            module.forward = types.MethodType(_gated_mlp, module)


@torch.no_grad()
def _computes(module: nn.Module, forward: Callable[[Any, Tensor], Tensor], first_weight: str) -> bool:
    try:
        owner, _, name = first_weight.rpartition(".")
        width = getattr(module.get_submodule(owner), name).shape[-1]
        # Small inputs show the epsilon, and large ones any clamp.
        scales = torch.tensor([1e-4, 1.0, 1e3])[:, None]
        x = (scales * torch.randn(3, width, generator=torch.Generator().manual_seed(0)))[None]
        ours, own = forward(module, x), module(x)
        return bool(((ours - own).norm(dim=-1) < 1e-5 * own.norm(dim=-1)).all())
    except (AttributeError, RuntimeError, TypeError):
        return False


def _gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(transient(_Gate.apply, mlp.gate_proj(x), mlp.up_proj(x)))


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    return transient(_RMSNorm.apply, x, norm.weight, norm.variance_epsilon)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        through = gradient * up
        torch.ops.aten.silu_backward.grad_input(through, gate, grad_input=through)
        return through, silu(gate).mul_(gradient)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = x.norm(dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        # A layer norm about a mean of zero, in one kernel; then its centring of the gradient is undone.
        wanted = [True, ctx.needs_input_grad[1], False]
        x_gradient, weight_gradient, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return x_gradient.add_((gradient @ weight)[..., None] * scale / len(weight)), weight_gradient, None
