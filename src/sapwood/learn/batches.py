"""Credited episodes to micro-batches, each within a budget of the tokens that it really computes."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.core.episode import Credited, Row
from sapwood.core.tree import shared_length
from sapwood.model.network import inputs_of
from sapwood.recipes.settings import Aggregation


@dataclass(frozen=True)
class WeightedRow:
    row: Row
    advantage: float
    weight: float  # each of its sampled tokens' share of the whole update's loss


@dataclass
class MicroBatch:
    rows: list[WeightedRow]
    tokens: int


def weigh(batch: Sequence[Credited], aggregation: Aggregation, max_sampled_tokens: int) -> list[WeightedRow]:
    """Denominators come from the whole batch, and from episodes, not rows: no split can change the loss."""
    counted = [(entry, count) for entry in batch if (count := entry.episode.sampled_tokens)]
    total = sum(count for _, count in counted)
    weighted = []
    for entry, count in counted:
        denominator = {
            "token_mean": total,
            "sequence_mean": len(counted) * count,
            "constant": len(counted) * max_sampled_tokens,
        }[aggregation]
        weighted += [
            WeightedRow(row, entry.advantage, 1 / denominator) for row in entry.episode.rows() if row.sampled
        ]
    return weighted


def pack(rows: Sequence[WeightedRow], budget: int, *, as_tree: bool) -> list[MicroBatch]:
    """As few micro-batches as the budget allows, of about one size. A row over the budget goes alone."""
    inputs = [inputs_of(entry.row) for entry in rows]
    # Sorted, rows are the tree's leaves in depth-first order: each adds what it does not share with the last.
    order = sorted(range(len(rows)), key=lambda i: inputs[i] if as_tree else [-len(inputs[i])])
    shared = [shared_length(inputs[i], inputs[j]) for i, j in zip(order, order[-1:] + order, strict=False)]

    def fill(limit: int) -> list[MicroBatch]:
        batches: list[MicroBatch] = []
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
