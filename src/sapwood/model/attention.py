"""Tree attention, registered with `transformers`, so that a model needs no code of its own here.

The model is given the nodes of a token tree as one long sequence, each with its depth as its position.
Outside attention, a transformer treats every token alone. So if each node attends to its own root path and
to nothing else, it gets the hidden state that it would have in any of the sequences that pass through it.

Shapes name `rows` for the nodes that a pass computes, and `nodes` for all whose keys it may read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from sapwood.model.blocks import Bucket, Chain, plan_buckets
from sapwood.model.recompute import recomputable
from sapwood.model.sparse import attend_sparsely, tree_mask

IMPLEMENTATION = "sapwood_tree"
_UNSUPPORTED = {
    "softcap": "soft-capped attention",
    "s_aux": "attention sinks",
    "position_bias": "a position bias",
}
_FEW_QUERIES = 16  # in a block, as when decoding


class NotATree(Exception):
    """The model does something that tree attention would get wrong."""


class KeyValueStore(Protocol):
    """A KV cache that is indexed by the nodes of a tree."""

    def exchange(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store this pass's keys and values, and return those of every node."""


class TreePass:
    """One forward pass over some chains of a tree. The model hands it to each attention layer in turn.

    The sampler gives it a store, which has the keys of earlier passes. The learner gives none: it computes
    the whole tree at once, so node numbers are row numbers.
    """

    def __init__(
        self, chains: Sequence[Chain], store: KeyValueStore | None = None, *, sparse: bool = False
    ) -> None:
        self.chains = chains
        self._store = store
        self._sparse = sparse
        self._layer = 0
        # By sliding window, as a model may mix layers that have one with layers that have none.
        self._sparse_masks: dict[int | None, Any] = {}
        self._layouts: dict[int | None, _BucketLayout] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None
    ) -> Tensor:
        """Compute one layer's attention.

        `query` and the result are [rows, heads, head_dim]. `key` and `value` are [rows, kv_heads, head_dim].
        """
        # The layers call in order, so the count of calls says whose keys these are.
        if self._store:
            key, value = self._store.exchange(self._layer, key, value)  # [nodes, kv_heads, head_dim]
        self._layer += 1

        if self._sparse:
            if window not in self._sparse_masks:
                self._sparse_masks[window] = tree_mask(self.chains, window, query.device)
            return attend_sparsely(query, key, value, self._sparse_masks[window], scale)

        # Planning runs in Python, so the first layer does it for all that have its window.
        if window not in self._layouts:
            heads_per_key = query.shape[1] // key.shape[1]
            self._layouts[window] = _BucketLayout(plan_buckets(self.chains, window), query, heads_per_key)
        layout = self._layouts[window]

        # Gather each bucket's queries, keys and values. A shared key is copied for every block that sees
        # it, so the backward pass gathers them again instead of keeping the copies.
        if layout.rows is not None:
            query = recomputable(torch.index_select, query, 0, layout.rows)
        buckets = zip(
            query.split(layout.row_counts),
            recomputable(torch.index_select, key, 0, layout.keys).split(layout.key_counts),
            recomputable(torch.index_select, value, 0, layout.keys).split(layout.key_counts),
            layout.masks,
            strict=True,
        )
        outputs = [_attend_bucket(*bucket, scale) for bucket in buckets]
        return recomputable(layout.in_row_order, *outputs)


class _BucketLayout:
    """The indices and masks of the buckets as tensors, made once for all the layers of a pass."""

    def __init__(self, buckets: Sequence[Bucket], query: Tensor, heads_per_key: int) -> None:
        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(query.device)

        rows = np.concatenate([bucket.rows.ravel() for bucket in buckets])
        is_in_order = np.array_equal(rows, np.arange(len(query)))
        self.rows = None if is_in_order else on_device(rows)
        # Padding repeats rows. The first copy of each is the one whose output counts.
        _, first_copies = np.unique(rows, return_index=True)
        self._first_copies = on_device(first_copies)
        self.keys = on_device(np.concatenate([bucket.keys.ravel() for bucket in buckets]))
        self.row_counts = [bucket.rows.size for bucket in buckets]
        self.key_counts = [bucket.keys.size for bucket in buckets]

        self.masks = []  # each is added to the scores: [blocks, 1, queries, keys]
        for bucket in buckets:
            mask = torch.where(on_device(bucket.visible), 0.0, -torch.inf).to(query.dtype)[:, None]
            if bucket.rows.shape[1] <= _FEW_QUERIES:  # `_attend_bucket` then folds heads into the queries
                mask = mask.repeat(1, 1, heads_per_key, 1)
            self.masks.append(mask)

    def in_row_order(self, *outputs: Tensor) -> Tensor:
        """Join the buckets' outputs, drop the padding, and restore the order of the rows."""
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return output if self.rows is None else output.index_select(0, self._first_copies)


def _attend_bucket(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Attend within each block of a bucket, with the blocks as the batch of one kernel call."""
    blocks = len(mask)
    heads = query.shape[1]
    kv_heads = key.shape[1]
    # [blocks * length, heads, head_dim] -> [blocks, heads, length, head_dim]
    query, key, value = (x.unflatten(0, (blocks, -1)).transpose(1, 2) for x in (query, key, value))
    queries = query.shape[2]
    if queries <= _FEW_QUERIES:
        # The heads that share a key become further queries, so that the key is read once.
        query = query.reshape(blocks, kv_heads, -1, query.shape[3])
    elif query.device.type != "cpu":  # where masked attention over shared keys has no fast kernel
        key, value = (x.repeat_interleave(heads // kv_heads, dim=1) for x in (key, value))
    shares_keys = query.shape[1] != key.shape[1]
    output = scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=shares_keys)
    # Back to [blocks * queries, heads, head_dim].
    return output.reshape(blocks, heads, queries, -1).transpose(1, 2).flatten(0, 1)


@dataclass(frozen=True)
class _SlidingWindow:
    """Stands in for a mask. The model hands each layer the right one, so no window has to be guessed."""

    size: int | None  # None for full attention


def _mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _SlidingWindow:
    """The function that `transformers` calls where it would build a causal mask."""
    if use_vmap:  # which `transformers` sets when a model passes a mask function of its own
        raise NotATree("it adds rules of its own to the causal mask")
    return _SlidingWindow(local_size)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _SlidingWindow,
    scaling: float | None = None,
    tree: TreePass | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The function that `transformers` calls in each attention layer."""
    if tree is None or not isinstance(attention_mask, _SlidingWindow):
        raise NotATree("it does not pass its arguments on to its attention")
    for name, feature in _UNSUPPORTED.items():
        if options.get(name) is not None:
            raise NotATree(f"it uses {feature}")
    # [1, heads, rows, head_dim] -> [rows, heads, head_dim]. Under autocast, rotary embeddings may have left
    # the queries and the keys in float32.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    output = tree.attend(query, key, value, attention_mask.size, scaling)
    return output[None], None  # and no attention weights


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
