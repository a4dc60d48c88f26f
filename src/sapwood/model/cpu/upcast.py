"""Sampling in bfloat16 on an x86 processor without bfloat16 instructions, which emulates them slowly.

Weights are upcast to float32 a tile at a time, so they take no more memory. The result is bfloat16's: the
same factors, summed in float32 and rounded once.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sapwood.model.cpu.linear import LARGE_WEIGHT
from sapwood.model.cpu.matmul import HAS_ONEDNN, PROCESSOR

EMULATES_BFLOAT16 = HAS_ONEDNN and PROCESSOR.get("avx512_bf16") is False
TILE_ELEMENTS = 1 << 21
MANY_ROWS = 24  # with fewer, reading the weights takes longer than the arithmetic


def use_upcast_linears(model: Any) -> None:
    for module in model.base_model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= LARGE_WEIGHT:
            module.__class__ = _UpcastLinear


class _UpcastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        if len(rows) < MANY_ROWS or torch.is_grad_enabled() or self.weight.dtype != torch.bfloat16:
            return super().forward(x)
        rows = rows.bfloat16().float()  # rounded as autocast would round them
        with torch.autocast("cpu", enabled=False):
            tiles = self.weight.split(max(1, TILE_ELEMENTS // self.in_features))
            y = torch.cat([rows @ tile.float().T for tile in tiles], dim=1)
        if self.bias is not None:
            y = y + self.bias
        return y.bfloat16().view(*x.shape[:-1], self.out_features)
