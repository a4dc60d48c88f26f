"""Rows through a model in micro-batches, each within a budget of the tokens that it really computes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from sapwood.core.episode import Row
from sapwood.core.tree import shared_length
from sapwood.model.network import Network, inputs_of


class HasRow(Protocol):
    @property
    def row(self) -> Row: ...


R = TypeVar("R", bound=HasRow)

Forward = Callable[[Sequence[Row]], Tensor]  # a number for each sampled position, end to end


@dataclass
class MicroBatch(Generic[R]):
    rows: list[R]
    tokens: int


def micro_batches(rows: Sequence[R], network: Network, budget: int | None) -> list[MicroBatch[R]]:
    """By default there is room beside the longest row, or rows with a long prompt could not share it."""
    longest = max((len(entry.row.ids) for entry in rows), default=0)
    default = max(network.hardware.tokens_per_pass, longest * 3 // 2)
    return pack(rows, budget or default, as_tree=network.on_tree)


@torch.no_grad()
def read(batches: Sequence[MicroBatch[R]], forward: Forward) -> dict[R, Tensor]:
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
        return total
    outputs = read(batches, forward)
    joined = torch.cat(list(outputs.values())).requires_grad_()
    (slopes,) = torch.autograd.grad(whole := loss(list(outputs), joined), joined)
    sizes = [sum(len(entry.row.sampled) for entry in batch.rows) for batch in batches]
    for batch, slope in zip(batches, slopes.split(sizes), strict=True):
        forward([entry.row for entry in batch.rows]).backward(slope)
    return whole.item()


def pack(rows: Sequence[R], budget: int, *, as_tree: bool) -> list[MicroBatch[R]]:
    """As few micro-batches as the budget allows, of about one size. A row over the budget goes alone."""
    inputs = [inputs_of(entry.row) for entry in rows]
    # Sorted, rows are the tree's leaves in depth-first order: each adds what it does not share with the last.
    order = sorted(range(len(rows)), key=lambda i: inputs[i] if as_tree else [-len(inputs[i])])
    shared = [shared_length(inputs[i], inputs[j]) for i, j in zip(order, order[-1:] + order, strict=False)]

    def fill(limit: int) -> list[MicroBatch[R]]:
        batches: list[MicroBatch[R]] = []
        width = 0
        for index, in_common in zip(order, shared, strict=True):
            cost = len(inputs[index]) - in_common if as_tree else width
            if batches and (batches[-1].tokens + cost <= limit or not cost):
                batches[-1].rows.append(rows[index])
                batches[-1].tokens += cost
            else:
                width = len(inputs[index])
                batches.append(MicroBatch([rows[index]], width))
        return batches

    # The smallest limit that needs no more passes evens them out, and so lowers the peak of memory.
    passes, low, high = len(fill(budget)), 1, budget
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(fill(middle)) <= passes else (middle + 1, high)
    return fill(high)
