"""Linear layers that multiply through `matmul.py`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.model.cpu.matmul import HAS_ONEDNN, matmul, pack_weight, packed_matmul

LARGE_WEIGHT = 1 << 16  # below this, the call costs more than the arithmetic


def use_fast_linears(model: Any) -> None:
    for module in model.base_model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= LARGE_WEIGHT:
            module.__class__ = _FastLinear


@contextlib.contextmanager
def packed_weights(model: nn.Module) -> Iterator[None]:
    """Keep a copy of the weights in oneDNN's own layout while sampling, when they do not change."""
    layers = [module for module in model.modules() if HAS_ONEDNN and isinstance(module, _FastLinear)]
    if any(weight.requires_grad for weight in model.parameters()):
        # The copies borrow the room that gradients will need. A frozen weight beneath an adapter has none.
        layers = [layer for layer in layers if layer.weight.requires_grad]
    try:
        for layer in layers:
            layer.packed = pack_weight(layer.weight)
        yield
    finally:
        for layer in layers:
            layer.packed = None


class _FastLinear(nn.Linear):
    packed: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        y = _Matmul.apply(rows, self.weight) if self.packed is None else packed_matmul(rows, self.packed)
        if self.bias is not None:
            y = y + self.bias
        return y.view(*x.shape[:-1], self.out_features)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        # Only the weight's gradient needs the input.
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return matmul(rows, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        return (
            matmul(gradient, weight) if ctx.needs_input_grad[0] else None,
            matmul(gradient.T, rows) if ctx.needs_input_grad[1] else None,
        )
