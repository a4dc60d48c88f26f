"""RMS norms, gated MLPs and rotary embeddings in few kernels, which keep little for the backward pass.

A module is recognised by what it computes, not by its class: one that differs keeps its own code.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.model.recompute import recomputable

Angles = tuple[Tensor, Tensor]  # the rotary embedding's cosines and sines, each [1, rows, head_dim]

_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class RowKernels:
    """A device's kernels that treat each row alone.

    Those of the backward pass take the output's gradient before the forward pass's arguments.
    """

    rms_norm: Callable[[Tensor, Tensor, float], Tensor]  # of x, a weight and an epsilon
    rms_norm_backward: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor | None]]
    silu_gate: Callable[[Tensor, Tensor], Tensor]  # `silu(gate) * up`
    silu_gate_backward: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class RotaryKernels(RowKernels):
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor]  # [rows, heads, head_dim], by `Angles`


def use_lean_layers(model: nn.Module, kernels: RowKernels, dtype: torch.dtype = torch.float32) -> None:
    """Replace what can be. `dtype` is that of the arithmetic."""
    for module in model.modules():
        name = type(module).__name__
        if name.endswith("RMSNorm"):
            _replace_if_same(module, functools.partial(_rms_norm, kernels, module), "weight", dtype)
            _replace_if_same(
                module, functools.partial(_rms_norm_around_one, kernels, module), "weight", dtype
            )
        elif name.endswith("MLP"):
            _replace_if_same(
                module, functools.partial(_gated_mlp, kernels, module), "gate_proj.weight", dtype
            )


def is_lean(module: nn.Module) -> bool:
    return getattr(module.forward, "func", None) in (_rms_norm, _rms_norm_around_one, _gated_mlp)


def rotated_heads(
    kernels: RotaryKernels, attention: Any, projected: Tensor, norm_name: str, angles: Angles
) -> Tensor:
    """Split queries or keys into heads, normalise them if the layer does, and rotate them as Llama does."""
    heads = projected.unflatten(1, (-1, attention.head_dim))
    norm = getattr(attention, norm_name, None)
    return _Rotate.apply(kernels, norm(heads) if norm else heads, *angles)


@torch.no_grad()
def _replace_if_same(
    module: nn.Module, forward: Callable[[Tensor], Tensor], first_weight: str, dtype: torch.dtype
) -> None:
    """Give the module this `forward`, if that gives what its own does. `first_weight` tells its width."""
    try:
        owner, _, name = first_weight.rpartition(".")
        weight = getattr(module.get_submodule(owner), name)
        # Small inputs show the epsilon, and large ones any clamp.
        scales = torch.tensor([1e-4, 1.0, 1e3])[:, None]
        noise = torch.randn(3, weight.shape[-1], generator=torch.Generator().manual_seed(0))
        x = (scales * noise)[None].to(weight.device, dtype)
        with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
            ours = forward(x).float()
            expected = module(x).float()
        errors = (ours - expected).norm(dim=-1)
    except (AttributeError, RuntimeError, TypeError):
        return
    if (errors < _TOLERANCES[dtype] * expected.norm(dim=-1)).all():
        module.forward = forward


def _gated_mlp(kernels: RowKernels, mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(recomputable(_SiluGate.apply, kernels, mlp.gate_proj(x), mlp.up_proj(x)))


def _rms_norm(kernels: RowKernels, norm: Any, x: Tensor) -> Tensor:
    return recomputable(_RMSNorm.apply, kernels, x, norm.weight, norm.variance_epsilon)


def _rms_norm_around_one(kernels: RowKernels, norm: Any, x: Tensor) -> Tensor:
    """The form of Gemma and Qwen3.5, whose weights start at zero."""
    return recomputable(_RMSNorm.apply, kernels, x, 1 + norm.weight.float(), norm.eps)


class _SiluGate(torch.autograd.Function):
    """Saves only its inputs, where autograd would save `silu(gate)` too."""

    @staticmethod
    def forward(ctx: Any, kernels: RowKernels, gate: Tensor, up: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(gate, up)
        return kernels.silu_gate(gate, up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernels.silu_gate_backward(gradient, *ctx.saved_tensors)


class _RMSNorm(torch.autograd.Function):
    """Saves only its input, where autograd would save the normalised input too."""

    @staticmethod
    def forward(ctx: Any, kernels: RowKernels, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.kernels = kernels
        ctx.epsilon = epsilon
        ctx.save_for_backward(x, weight)
        return kernels.rms_norm(x, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernels.rms_norm_backward(gradient, *ctx.saved_tensors, ctx.epsilon), None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: RotaryKernels, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.angles = (cos, sin)
        return kernels.rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None, None]:
        cos, sin = ctx.angles
        return None, ctx.kernels.rotate(gradient, cos, -sin), None, None
