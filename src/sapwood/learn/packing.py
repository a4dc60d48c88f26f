"""Packs rows into micro-batches, each within a budget of the tokens whose activations it holds.

On the tree, a prefix that several rows of a micro-batch share is computed once, and so counts once. On flat
rows, every row counts as long as the longest, to which it is padded.
"""

import gc
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch

from sapwood.config.settings import LearnerSettings
from sapwood.core.episode import Row
from sapwood.core.errors import RunError
from sapwood.core.tree import shared_length
from sapwood.model.hardware import is_out_of_memory
from sapwood.model.network import Network, inputs_of

log = logging.getLogger(__name__)

MIN_BUDGET_IN_ROWS = 1.5  # the default budget, at least, in lengths of the longest row
MAX_GPU_BUDGET = 16384
_BUDGET_STEP = 2048
_ACTIVATIONS_IN_WIDTHS = 18  # the numbers that a layer keeps for a token


class HasRow(Protocol):
    @property
    def row(self) -> Row: ...


R = TypeVar("R", bound=HasRow)
T = TypeVar("T")


@dataclass
class MicroBatch(Generic[R]):
    """The rows of one forward and backward pass."""

    rows: list[R]
    tokens: int  # whose activations it holds
    inherited: int = 0  # those of them that an earlier micro-batch has computed

    @property
    def new_tokens(self) -> int:
        return self.tokens - self.inherited


class Packer:
    """Chooses the micro-batches of a learner. With several ranks, a micro-batch holds a share for each."""

    def __init__(self, network: Network, settings: LearnerSettings, ranks: int = 1) -> None:
        self._network = network
        self._budget = settings.micro_batch_tokens
        self._ranks = ranks
        self._default_budget = network.hardware.tokens_per_pass
        if network.hardware.device.type == "cuda" and ranks == 1:
            self._default_budget = max(self._default_budget, _tokens_that_fit_a_gpu(network))

    def with_micro_batches(self, rows: Sequence[R], work: Callable[[list[MicroBatch[R]]], T]) -> T:
        """Call `work` on the rows' micro-batches.

        If memory runs out, lower the budget for good and call it again, so it must be safe to repeat.
        """
        while True:
            batches = [batch for role_rows in _by_role(rows) for batch in self._micro_batches(role_rows)]
            try:
                return work(batches)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            gc.collect()  # out here, where no traceback holds the failed pass's tensors
            self._shrink(batches)

    def _micro_batches(self, rows: Sequence[R]) -> list[MicroBatch[R]]:
        # By default there is room beside the longest row, or rows with a long prompt could not share it.
        longest = max((len(entry.row.ids) for entry in rows), default=0)
        default_budget = max(self._default_budget, int(longest * MIN_BUDGET_IN_ROWS))
        shares = pack(
            rows, self._budget or default_budget, as_tree=self._network.on_tree, multiple=self._ranks
        )
        if self._ranks == 1:
            return shares

        # `pack` has made a share for each rank, and they run side by side as one micro-batch.
        batches = []
        for start in range(0, len(shares), self._ranks):
            rank_shares = shares[start : start + self._ranks]
            joined_rows = [entry for share in rank_shares for entry in share.rows]
            batches.append(MicroBatch(joined_rows, sum(share.tokens for share in rank_shares)))
        return batches

    def _shrink(self, batches: Sequence[MicroBatch[R]]) -> None:
        longest_row = max(len(inputs_of(entry.row)) for batch in batches for entry in batch.rows)
        largest_batch = max(batch.tokens for batch in batches)
        # A row cannot be split, so no budget would make this pass smaller.
        if largest_batch <= longest_row:
            raise RunError(
                f"Memory ran out on one row of {longest_row} tokens. Set learner.gradient_checkpointing=true "
                "and pass --resume; or start anew with model.lora_rank=16 or a lower "
                "harness.max_context_tokens."
            )
        self._budget = max(longest_row, largest_batch // 2)
        log.warning("Memory ran out, so learner.micro_batch_tokens is %d from here on.", self._budget)


def _tokens_that_fit_a_gpu(network: Network) -> int:
    """A pass of any size costs the host the same, and a fast GPU waits for it. So take half the room."""
    config = network.model.config.get_text_config()
    token_bytes = (
        _ACTIVATIONS_IN_WIDTHS
        * config.hidden_size
        * config.num_hidden_layers
        * network.hardware.dtype.itemsize
    )
    gradient_bytes = sum(weight.nbytes for weight in network.model.parameters() if weight.requires_grad)
    spare = network.hardware.memory_bytes - torch.cuda.memory_allocated() - 2 * gradient_bytes
    return min(MAX_GPU_BUDGET, spare // 2 // token_bytes // _BUDGET_STEP * _BUDGET_STEP)


def _by_role(rows: Sequence[R]) -> list[list[R]]:
    """Split rows by role. Roles share few tokens, so it costs little to measure each one's gradient."""
    roles = dict.fromkeys(entry.row.role for entry in rows)
    return [[entry for entry in rows if entry.row.role == role] for role in roles]


def pack(rows: Sequence[R], budget: int, *, as_tree: bool, multiple: int = 1) -> list[MicroBatch[R]]:
    """Make as few micro-batches as the budget allows, rounded up to a `multiple`, and of about one size.

    A row over the budget goes alone.
    """
    inputs = [inputs_of(entry.row) for entry in rows]
    # Sorted by their tokens, rows are the tree's leaves in depth-first order, and each adds only what it does
    # not share with the one before. Flat rows go longest first, so a micro-batch's first sets its width.
    order = sorted(range(len(rows)), key=lambda index: inputs[index] if as_tree else [-len(inputs[index])])
    shared = [0] * len(order)
    for position in range(1, len(order)):
        shared[position] = shared_length(inputs[order[position]], inputs[order[position - 1]])

    def fill(limit: int) -> list[MicroBatch[R]]:
        """Take the rows in order, and start a new micro-batch whenever the next would pass `limit`."""
        batches: list[MicroBatch[R]] = []
        width = 0
        for index, shared_tokens in zip(order, shared, strict=True):
            cost = len(inputs[index]) - shared_tokens if as_tree else width
            # A row that adds no token joins even a micro-batch that is over the limit.
            if batches and (batches[-1].tokens + cost <= limit or cost == 0):
                batches[-1].rows.append(rows[index])
                batches[-1].tokens += cost
            else:
                width = len(inputs[index])
                batches.append(MicroBatch([rows[index]], width, shared_tokens if as_tree else 0))
        return batches

    # Bisect for the smallest limit that needs no more passes. That evens them out, and lowers peak memory.
    passes = math.ceil(len(fill(budget)) / multiple) * multiple
    low = 1
    high = budget
    while low < high:
        middle = (low + high) // 2
        if len(fill(middle)) <= passes:
            high = middle
        else:
            low = middle + 1
    return fill(high)
