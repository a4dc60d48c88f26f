"""Tree attention through our own kernel, which needs no plan but each row's path."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.model.activations import Rows, reusable
from sapwood.model.attention import Scoring
from sapwood.model.chain import Chain, depths_of
from sapwood.model.cpu import kernels


class KernelAttention:
    """An `Attention` that reads keys and values in place, so that planning costs by the new tokens alone."""

    def __init__(self, chains: Sequence[Chain], window: int | None) -> None:
        self._paths = [np.ascontiguousarray(chain.path, np.int32) for chain in chains]
        addresses = np.array([path.ctypes.data for path in self._paths], np.uintp)
        self._addresses = addresses.repeat([chain.count for chain in chains])
        self._depths = depths_of(chains).astype(np.int32)
        self._window = window

    def __call__(
        self, layer: nn.Module, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        if not scoring.is_plain:
            raise NotImplementedError("the kernel has neither soft caps nor sinks")
        if not all(x.transpose(0, 1).is_contiguous() for x in (keys, values)):  # as they are in a cache
            keys = keys.contiguous()
            values = values.contiguous()
        inputs = (query.contiguous(), keys, values)
        if torch.is_grad_enabled():
            return _Attend.apply(self, layer, scoring.scale, *inputs)
        output, _ = self.forward(layer, scoring.scale, *inputs)
        return output

    def queries(self, scale: float) -> kernels.Queries:
        return kernels.Queries(self._addresses, self._depths, self._window, scale)

    def forward(
        self, layer: nn.Module, scale: float, query: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, ...]:
        def compute(rows: Rows) -> tuple[Tensor, ...]:
            queries = replace(self.queries(scale), paths=self._addresses[rows], depths=self._depths[rows])
            return kernels.attention(queries, query[rows], keys, values)

        return reusable(layer, compute)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, attention: KernelAttention, layer: nn.Module, scale: float, *inputs: Tensor
    ) -> Tensor:
        output, log_sums = attention.forward(layer, scale, *inputs)
        ctx.attention = attention  # which keeps the paths alive
        ctx.scale = scale
        ctx.save_for_backward(*inputs, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, values, output, log_sums = ctx.saved_tensors
        queries = ctx.attention.queries(ctx.scale)
        gradients = kernels.attention_backward(queries, (query, keys, values), (output, log_sums), gradient)
        return None, None, None, *gradients
