"""The same arithmetic, arranged for a CPU. Only our own model instance is changed."""

import ctypes
import platform
from typing import Any

import torch
from torch import Tensor, nn

_FEW_ROWS = range(4, 57)  # where BLAS is up to twice as fast with the weights as its left operand
_LARGE_WEIGHT = 1 << 16


def tune_for_cpu(model: nn.Module) -> None:
    _keep_freed_memory()
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _LARGE_WEIGHT:
            module.__class__ = _Linear


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.is_cpu and x.numel() // x.shape[-1] in _FEW_ROWS and not torch.is_grad_enabled():
        output = (weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
        return output if bias is None else output + bias
    return nn.functional.linear(x, weight, bias)


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if self.weight.grad is not None and self.bias is None and torch.is_grad_enabled():
            return _AccumulatingLinear.apply(x, self.weight)
        return linear(x, self.weight, self.bias)


class _AccumulatingLinear(torch.autograd.Function):
    """Adds the weights' gradient to the earlier micro-batches' inside the product, saving a pass over both."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.total = weight.grad
        return nn.functional.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        x, weight = ctx.saved_tensors
        ctx.total.addmm_(gradient.flatten(0, -2).T, x.flatten(0, -2))
        return gradient @ weight, None


def _keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and every pass would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 32 << 20)
