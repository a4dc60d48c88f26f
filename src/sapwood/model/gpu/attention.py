"""The learner's attention on a GPU: one call for a whole pass, which skips empty tiles of the mask."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.model.attention import Scoring
from sapwood.model.chain import Chain
from sapwood.model.gpu.kernels import sparse
from sapwood.model.gpu.kernels.softmax import in_one_width, tile_side
from sapwood.model.gpu.tiles import plan_tiles
from sapwood.model.hardware import to_device


class SparseAttention:
    """An `Attention` that reads every key and value where it lies."""

    def __init__(self, chains: Sequence[Chain], window: int | None) -> None:
        self._chains = chains
        self._window = window
        self._tiles: dict[int, list[Tensor]] = {}  # by their side, which depends on a layer's heads

    def __call__(
        self, layer: nn.Module, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        inputs = in_one_width(query, keys, values)
        side = tile_side(inputs[0])
        if side not in self._tiles:
            tables = plan_tiles(self._chains, len(keys), self._window, side)
            self._tiles[side] = [to_device(torch.from_numpy(table), query.device) for table in tables]
        output = _AttendInTiles.apply(self._tiles[side], self._window, scoring, scoring.sinks, *inputs)
        return output[:, :, : values.shape[2]]


class _AttendInTiles(torch.autograd.Function):
    """`sinks` are those of `scoring`. They are an argument so that autograd knows of them."""

    @staticmethod
    def forward(
        ctx: Any, tiles: list[Tensor], window: int | None, scoring: Scoring, sinks: Tensor, *inputs: Tensor
    ) -> Tensor:
        output, log_sums = sparse.attend(inputs, tiles, window, scoring)
        ctx.plan = (tiles, window, scoring)
        ctx.save_for_backward(*inputs, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, log_sums = ctx.saved_tensors
        *gradients, sink_gradient = sparse.attend_backward(gradient, inputs, (output, log_sums), *ctx.plan)
        return None, None, None, sink_gradient, *gradients
