"""Runs micro-batches through a model, forward and back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sapwood.core.episode import Row
from sapwood.learn.packing import MicroBatch, R

Forward = Callable[[Sequence[Row]], Tensor]  # a number for each sampled position, end to end


@torch.no_grad()
def infer(batches: Sequence[MicroBatch[R]], forward: Forward) -> dict[R, Tensor]:
    """Return each row's outputs, without gradients."""
    outputs: dict[R, Tensor] = {}
    for batch in batches:
        by_row = forward(_rows_of(batch)).split(_sampled_counts(batch))
        outputs.update(zip(batch.rows, by_row, strict=True))
    return outputs


def backpropagate(
    batches: Sequence[MicroBatch[R]],
    forward: Forward,
    loss: Callable[[Sequence[R], Tensor], Tensor],
    *,
    tokenwise: bool,
    after: Callable[[MicroBatch[R]], None] = lambda _: None,
) -> float:
    """Add the loss's gradient to the weights', and return the loss. `after` follows each backward pass.

    A `tokenwise` loss is a sum over micro-batches. Either way, their size cannot change the result.
    """
    if tokenwise or len(batches) == 1:
        total = 0.0
        for batch in batches:
            batch_loss = loss(batch.rows, forward(_rows_of(batch)))
            batch_loss.backward()  # at once, so that only one micro-batch has its activations in memory
            total += batch_loss.item()
            after(batch)
        return total

    # A loss that couples rows needs all their outputs at once. So get them from a pass without gradients,
    # and differentiate the loss with respect to them.
    outputs = infer(batches, forward)
    all_outputs = torch.cat(list(outputs.values())).requires_grad_()
    whole_loss = loss(list(outputs), all_outputs)
    (output_gradients,) = torch.autograd.grad(whole_loss, all_outputs)

    # Then run each micro-batch again, and send its part of that gradient back through the model.
    sizes = [sum(_sampled_counts(batch)) for batch in batches]
    for batch, gradient in zip(batches, output_gradients.split(sizes), strict=True):
        forward(_rows_of(batch)).backward(gradient)
        after(batch)
    return whole_loss.item()


def _rows_of(batch: MicroBatch[R]) -> list[Row]:
    return [entry.row for entry in batch.rows]


def _sampled_counts(batch: MicroBatch[R]) -> list[int]:
    return [len(entry.row.sampled) for entry in batch.rows]
