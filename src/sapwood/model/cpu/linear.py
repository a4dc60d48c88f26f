"""Linear layers that multiply through our own kernel, or else through `matmul.py`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.model.activations import Rows, reusable
from sapwood.model.cpu import kernels
from sapwood.model.cpu.kernels import int16
from sapwood.model.cpu.matmul import HAS_ONEDNN, add_matmul, matmul, pack_weight, packed_matmul

LARGE_WEIGHT = 1 << 16  # below this, the call costs more than the arithmetic


def use_fast_linears(model: Any, *, with_kernels: bool) -> None:
    for module in model.base_model.modules():
        if type(module) is not nn.Linear:
            continue
        if with_kernels:  # small ones too, as they must all be batch-invariant
            module.__class__ = KernelLinear
        elif module.weight.numel() >= LARGE_WEIGHT:
            module.__class__ = _FastLinear


@contextlib.contextmanager
def packed_weights(model: nn.Module) -> Iterator[None]:
    """Keep a copy of the weights in the form that their kernel reads, as sampling has many small passes."""
    layers = [module for module in model.modules() if HAS_ONEDNN and type(module) is _FastLinear]
    if any(weight.requires_grad for weight in model.parameters()):
        # The copies borrow the room that gradients will need. A frozen weight beneath an adapter has none.
        layers = [layer for layer in layers if layer.weight.requires_grad]
    layers += [module for module in model.modules() if isinstance(module, Int16Linear)]
    try:
        for layer in layers:
            layer.packed = layer.pack()
        yield
    finally:
        for layer in layers:
            layer.packed = None


class _FastLinear(nn.Linear):
    packed: Any = None
    # The products of the backward pass.
    matmul = staticmethod(matmul)
    add_matmul = staticmethod(add_matmul)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        y = _Linear.apply(rows, self.weight, self) if torch.is_grad_enabled() else self.multiply(rows)
        if self.bias is not None:
            y = y + self.bias
        return y.view(*x.shape[:-1], self.out_features)

    def multiply(self, rows: Tensor) -> Tensor:
        """Return `rows @ weight.T`, outside autograd."""
        return matmul(rows, self.weight.T) if self.packed is None else packed_matmul(rows, self.packed)

    def pack(self) -> Any:
        return pack_weight(self.weight)  # for oneDNN, as MKL is slow on a few rows


class KernelLinear(_FastLinear):
    def multiply(self, rows: Tensor) -> Tensor:
        (y,) = reusable(self, lambda some: (kernels.linear(rows[some], self.weight),))
        return y


class Int16Linear(_FastLinear):
    """Multiplies in 16-bit integers. Its weights stay in float32, so no update is lost to rounding."""

    gives_float16 = False  # which halves what the sampler keeps of its outputs
    matmul = staticmethod(int16.matmul)
    add_matmul = staticmethod(int16.add_matmul)

    def multiply(self, rows: Tensor) -> Tensor:
        def compute(some: Rows) -> tuple[Tensor]:
            y = int16.matmul(rows[some], self.rounded_weight())
            return (y.half() if self.gives_float16 else y,)

        (y,) = reusable(self, compute)
        return y.float()

    def pack(self) -> int16.Rounded:
        return int16.rounded(self.weight.T)

    def rounded_weight(self) -> int16.Rounded:
        return self.packed or self.pack()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, layer: _FastLinear) -> Tensor:
        ctx.layer = layer
        # Only the weight's gradient needs the input.
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return layer.multiply(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        rows, weight = ctx.saved_tensors
        layer = ctx.layer
        rows_gradient = layer.matmul(gradient, weight) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return rows_gradient, None, None
        accumulated = layer.weight.grad
        if accumulated is None:
            return rows_gradient, layer.matmul(gradient.T, rows), None
        # Adding straight into `.grad` saves two passes over memory as large as the weights.
        layer.add_matmul(accumulated, gradient.T, rows)
        return rows_gradient, None, None
