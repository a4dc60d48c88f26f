"""Runs micro-batches through a model, forward and back."""

import contextlib
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sapwood.core.episode import Row
from sapwood.learn.packing import MicroBatch, R
from sapwood.model.network import inputs_of
from sapwood.model.prefixes import SharedPrefixes

# It gives a number for each sampled position of a micro-batch's rows, end to end.
Forward = Callable[[Sequence[Row], SharedPrefixes], Tensor]


@torch.no_grad()
def infer(batches: Sequence[MicroBatch[R]], forward: Forward) -> dict[R, Tensor]:
    """Return each row's outputs, without gradients."""
    outputs: dict[R, Tensor] = {}

    def keep(batch: MicroBatch[R], batch_outputs: Tensor) -> None:
        outputs.update(zip(batch.rows, batch_outputs.split(_sampled_counts(batch)), strict=True))

    _run(batches, forward, keep)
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
        losses = []

        def go_back(batch: MicroBatch[R], batch_outputs: Tensor) -> None:
            batch_loss = loss(batch.rows, batch_outputs)
            batch_loss.backward()  # at once, so that only one micro-batch has its activations in memory
            losses.append(batch_loss.item())

        _run(batches, forward, go_back, after)
        return sum(losses)

    # A loss that couples rows needs all their outputs at once. So get them from a pass without gradients,
    # and differentiate the loss with respect to them.
    outputs = infer(batches, forward)
    all_outputs = torch.cat(list(outputs.values())).requires_grad_()
    whole_loss = loss(list(outputs), all_outputs)
    (output_gradients,) = torch.autograd.grad(whole_loss, all_outputs)

    # Then run each micro-batch again, and send its part of that gradient back through the model.
    sizes = [sum(_sampled_counts(batch)) for batch in batches]
    gradients = iter(output_gradients.split(sizes))
    _run(batches, forward, lambda _, batch_outputs: batch_outputs.backward(next(gradients)), after)
    return whole_loss.item()


def _run(
    batches: Sequence[MicroBatch[R]],
    forward: Forward,
    use: Callable[[MicroBatch[R], Tensor], None],
    after: Callable[[MicroBatch[R]], None] = lambda _: None,
) -> None:
    """Hand each micro-batch's outputs to `use`. A prefix that several of them share is computed once."""
    # Roles share none, so that a role's gradient is whole by its last micro-batch.
    for _, of_role in itertools.groupby(batches, key=lambda batch: batch.rows[0].row.role):
        role_batches = list(of_role)
        rows = [[entry.row for entry in batch.rows] for batch in role_batches]
        prefixes = SharedPrefixes([[inputs_of(row) for row in batch_rows] for batch_rows in rows])
        with contextlib.closing(prefixes):
            for batch, batch_rows in zip(role_batches, rows, strict=True):
                use(batch, forward(batch_rows, prefixes))
                prefixes.finish()
                after(batch)


def _sampled_counts(batch: MicroBatch[R]) -> list[int]:
    return [len(entry.row.sampled) for entry in batch.rows]
