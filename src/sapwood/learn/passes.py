"""Micro-batches through a model, forward and back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sapwood.core.episode import Row
from sapwood.learn.packing import MicroBatch, R

Forward = Callable[[Sequence[Row]], Tensor]  # a number for each sampled position, end to end


@torch.no_grad()
def infer(batches: Sequence[MicroBatch[R]], forward: Forward) -> dict[R, Tensor]:
    outputs: dict[R, Tensor] = {}
    for batch in batches:
        parts = forward([entry.row for entry in batch.rows]).split([len(e.row.sampled) for e in batch.rows])
        outputs.update(zip(batch.rows, parts, strict=True))
    return outputs


def backpropagate(
    batches: Sequence[MicroBatch[R]],
    forward: Forward,
    loss: Callable[[Sequence[R], Tensor], Tensor],
    *,
    separable: bool,
    after: Callable[[MicroBatch[R]], None] = lambda _: None,
) -> float:
    """Add the loss's gradient to the weights', and return the loss.

    A loss that is no sum over micro-batches gets all outputs first, from a pass without gradients. Its slope
    at each output then goes back through the micro-batches, so that their size cannot change the result.
    """
    if separable or len(batches) == 1:
        total = 0.0
        for batch in batches:
            (part := loss(batch.rows, forward([entry.row for entry in batch.rows]))).backward()
            total += part.item()
            after(batch)
        return total
    outputs = infer(batches, forward)
    joined = torch.cat(list(outputs.values())).requires_grad_()
    (slopes,) = torch.autograd.grad(whole := loss(list(outputs), joined), joined)
    sizes = [sum(len(entry.row.sampled) for entry in batch.rows) for batch in batches]
    for batch, slope in zip(batches, slopes.split(sizes), strict=True):
        forward([entry.row for entry in batch.rows]).backward(slope)
        after(batch)
    return whole.item()
