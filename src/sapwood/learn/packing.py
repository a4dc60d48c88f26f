"""Rows into micro-batches, each within a budget of the tokens that it really computes."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from sapwood.config.settings import LearnerSettings
from sapwood.core.episode import Row
from sapwood.core.errors import RunError
from sapwood.core.tree import shared_length
from sapwood.model.hardware import is_out_of_memory
from sapwood.model.network import Network, inputs_of

log = logging.getLogger(__name__)


class HasRow(Protocol):
    @property
    def row(self) -> Row: ...


R = TypeVar("R", bound=HasRow)
T = TypeVar("T")


@dataclass
class MicroBatch(Generic[R]):
    rows: list[R]
    tokens: int


class Packer:
    """With several ranks, a micro-batch holds a share for each."""

    def __init__(self, network: Network, settings: LearnerSettings, ranks: int = 1) -> None:
        self._network, self._budget, self._ranks = network, settings.micro_batch_tokens, ranks

    def with_micro_batches(self, rows: Sequence[R], work: Callable[[list[MicroBatch[R]]], T]) -> T:
        """`work` on their micro-batches. If memory runs out, it starts again on smaller ones, for good."""
        while True:
            batches = [batch for own in _by_role(rows) for batch in self._micro_batches(own)]
            try:
                return work(batches)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            gc.collect()  # out here, where no traceback holds the failed pass's tensors
            self._shrink(batches)

    def _micro_batches(self, rows: Sequence[R]) -> list[MicroBatch[R]]:
        """By default there is room beside the longest row, or rows with a long prompt could not share it."""
        longest = max((len(entry.row.ids) for entry in rows), default=0)
        budget = self._budget or max(self._network.hardware.tokens_per_pass, longest * 3 // 2)
        shares = pack(rows, budget, as_tree=self._network.on_tree, multiple=self._ranks)
        rounds = (shares[start : start + self._ranks] for start in range(0, len(shares), self._ranks))
        return [MicroBatch([r for s in one for r in s.rows], sum(s.tokens for s in one)) for one in rounds]

    def _shrink(self, batches: Sequence[MicroBatch[R]]) -> None:
        longest = max(len(inputs_of(entry.row)) for batch in batches for entry in batch.rows)
        if (largest := max(batch.tokens for batch in batches)) <= longest:
            raise RunError(
                f"Memory ran out on one row of {longest} tokens. Set learner.gradient_checkpointing=true and "
                "pass --resume; or start anew with model.lora_rank=16 or a lower harness.max_context_tokens."
            )
        self._budget = max(longest, largest // 2)
        log.warning("Memory ran out, so learner.micro_batch_tokens is %d from here on.", self._budget)


def _by_role(rows: Sequence[R]) -> list[list[R]]:
    """Roles share few tokens, so it costs little to keep their gradients apart, and measure each."""
    roles = dict.fromkeys(entry.row.role for entry in rows)
    return [[entry for entry in rows if entry.row.role == role] for role in roles]


def pack(rows: Sequence[R], budget: int, *, as_tree: bool, multiple: int = 1) -> list[MicroBatch[R]]:
    """As few micro-batches as the budget allows, rounded up to a `multiple`, and of about one size.

    A row over the budget goes alone.
    """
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
    passes = -(-len(fill(budget)) // multiple) * multiple
    low = 1
    high = budget
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(fill(middle)) <= passes else (middle + 1, high)
    return fill(high)
